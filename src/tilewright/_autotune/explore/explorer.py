"""Picks the config for each launch of an explored kernel, and remembers it.

Launch options hold for all calls of a like size. A changed tile holds only for the very sizes at
which it has been checked, so each new set of sizes has a short race of its own.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from triton.errors import TritonError

from tilewright._autotune.binding import wide_key
from tilewright._autotune.buckets import shared_if_asked
from tilewright._autotune.call import Call
from tilewright._autotune.explore import table
from tilewright._autotune.explore.kernel import Exploration, sizes_of
from tilewright._autotune.explore.recording import record_exploration
from tilewright._autotune.kernel import KernelDefinition
from tilewright._autotune.scout import SCOUT
from tilewright._autotune.space import Config, changed, split_launch_options
from tilewright._core import settings, workload_log
from tilewright._core.search.search import working
from tilewright._core.search.walk import MARGIN
from tilewright._core.trial import Candidate
from tilewright._gpu.snapshot import is_alive
from tilewright._torch.machinery import unobserved
from tilewright._triton import jit
from tilewright._triton.quiet import quiet_assembler
from tilewright._tuner import policy
from tilewright._tuner.tunable import Choice

logger = logging.getLogger("tilewright")

# For one kernel in one process, as its sizes or its constants may never stop changing.
MAX_SEARCHES = 8  # of each kind: walks, and races at new sizes
MAX_REMEMBERED = 1024

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass
class Pick:
    """The config for some calls."""

    start: Config  # the author's config, with the call's own launch options
    config: Config
    row: table.Row = field(default_factory=table.Row)
    changes: Kwargs = field(default_factory=dict)
    conditions: Hashable = None  # if nothing was stored or timed: the settings that it holds for
    launch: Callable[..., Any] | None = None  # generated for a kernel that has no autotuner

    def give_up(self, error: TritonError) -> None:
        """Go back to the start, as Triton has refused the config for other arguments."""
        if not self.changes:
            raise error
        self.config, self.changes, self.launch = self.start, {}, None
        self.row.after_us, self.row.text = self.row.before_us, "nothing: it no longer compiles"


@dataclass
class _Explored:
    """What exploring has found for one key."""

    listed: Config  # the config of the author's list that it started from
    any_size: Pick
    finalists: list[Candidate] = field(default_factory=list)  # if a changed tile has won
    by_sizes: dict[Hashable, Pick] = field(default_factory=dict)
    settled: Pick | None = None  # `any_size`, if that holds for all sizes and settings


class Explorer:
    """Belongs to one kernel. A call's keywords may include launch options."""

    def __init__(self, tuner: Any, definition: Callable[[], KernelDefinition]) -> None:
        self.tuner, self._definition = tuner, definition
        self.forms: dict[Hashable, tuple[Callable[..., Hashable], dict[Hashable, _Explored]]] = {}
        self._searches: Counter[str] = Counter()

    def pick(self, listed: Config, grid: Any, args: Args, kwargs: Kwargs) -> Pick:
        try:
            key_of, known = self.forms[(len(args), *kwargs) if kwargs else len(args)]
            explored = known[key_of(args, kwargs)]
        except (KeyError, TypeError):
            explored = self._explore(listed, grid, args, kwargs)
        pick = explored.any_size
        if explored.listed is not listed or (pick.conditions and _is_outdated(pick)):
            explored = self._explore(listed, grid, args, kwargs)
            pick = explored.any_size
        if explored.finalists:
            pick = self._at_these_sizes(explored, grid, args, kwargs)
        pick.row.calls += 1
        return pick

    def _explore(self, listed: Config, grid: Any, args: Args, kwargs: Kwargs) -> _Explored:
        asked, _ = split_launch_options(kwargs)
        start = changed(listed, asked) if asked else listed
        explored = _Explored(listed, Pick(start, start))
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self.forms:
            self.forms[form] = wide_key(self.tuner, args, kwargs), {}
        key_of, known = self.forms[form]
        key = key_of(args, kwargs)
        if SCOUT.is_dry_run or len(known) >= MAX_REMEMBERED or not _is_hashable(key):
            return explored
        if workload_log.is_on() and key not in known:
            call = Call(self.tuner, args, dict(grid=grid, warmup=False, **kwargs))
            record_exploration(call, self._definition())
        resolved = self._resolve(start, grid, args, kwargs)
        if resolved:
            tunable, choice = resolved
            winner = choice.candidate
            if tunable.changes_tile(winner):
                winner = _fastest_with_the_same_tile(tunable, choice)
                explored.finalists = [choice.candidate, winner]
            explored.any_size = _pick(tunable, choice, winner)
            if choice.is_provisional:
                return explored
        if not explored.finalists and not explored.any_size.conditions:
            explored.settled = explored.any_size
        known[key] = explored
        return explored

    def _at_these_sizes(self, explored: _Explored, grid: Any, args: Args, kwargs: Kwargs) -> Pick:
        fallback = explored.any_size
        key = sizes_of((*args, *kwargs.values())), self._grid(fallback.start, grid, args, kwargs)
        pick = explored.by_sizes.get(key)
        if pick and not (pick.conditions and _is_outdated(pick)):
            return pick
        if SCOUT.is_dry_run or len(explored.by_sizes) >= MAX_REMEMBERED:
            return fallback
        resolved = self._resolve(fallback.start, grid, args, kwargs, explored.finalists)
        if resolved is None:
            pick = fallback
        elif resolved[1].is_provisional:
            return fallback
        elif resolved[1].source == "predicted":
            pick = replace(fallback, conditions=settings.fingerprint())
        else:
            pick = _pick(*resolved, resolved[1].candidate)
        explored.by_sizes[key] = pick
        return pick

    def _grid(self, config: Config, grid: Any, args: Args, kwargs: Kwargs) -> tuple[int, ...]:
        """Work out the grid, whose function may know of a size that no argument shows."""
        if not callable(grid):
            return tuple(grid)
        values = jit.values_under(self.tuner, (args, kwargs | config.all_kwargs()))
        return jit.grid_of(grid, values)

    def _resolve(
        self,
        start: Config,
        grid: Any,
        args: Args,
        kwargs: Kwargs,
        finalists: list[Candidate] | None = None,
    ) -> tuple[Exploration, Choice] | None:
        """Explore or race the finalists, or find that stored. None means that it has failed."""
        _, others = split_launch_options(kwargs)
        call = Call(self.tuner, args, dict(grid=grid, warmup=False, **others))
        kind = "race" if finalists else "walk"
        try:
            with unobserved(), quiet_assembler(), call.on_its_gpu():
                tunable = Exploration(call, self._definition(), start)
                tunable = (
                    tunable.at_these_sizes(finalists) if finalists else shared_if_asked(tunable)
                )
                tunable.may_search = self._searches[kind] < MAX_SEARCHES
                choice = policy.resolve(tunable)
        except Exception as error:  # if the call is at fault, its own launch will say so
            if not is_alive(call.where):
                raise
            logger.info("cannot explore %s: %r", call.jit.__name__, error)
            return None
        self._searches[kind] += choice.source == "measured"
        return tunable, choice


def _pick(tunable: Exploration, choice: Choice, winner: Candidate) -> Pick:
    space, name = tunable.space, tunable.key["kernel"]
    start = space.config(space.start)
    if choice.source == "predicted":
        row = table.new_row(name, f"nothing: {choice.obstacle or 'not explored'}")
        return Pick(start, start, row, conditions=settings.fingerprint())
    changes, before = space.changes(winner), dict(space.start.params)
    steps = [f"{knob} {before.get(knob, 'unset')} -> {value}" for knob, value in changes.items()]
    row = table.new_row(name, ", ".join(steps) or "nothing")
    row.before_us, row.after_us = (choice.trials[c].time_us for c in (space.start, winner))
    return Pick(start, space.config(winner), row, changes)


def _fastest_with_the_same_tile(tunable: Exploration, choice: Choice) -> Candidate:
    space, trials = tunable.space, choice.trials
    limit_us = trials[space.start].time_us / MARGIN
    faster = [c for c in working(trials, trials) if trials[c].time_us < limit_us]
    safe = [c for c in faster if space.admits(c) and not tunable.changes_tile(c)]
    return min(safe, key=lambda c: trials[c].time_us, default=space.start)


def _is_outdated(pick: Pick) -> bool:
    return pick.conditions != settings.fingerprint()


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
