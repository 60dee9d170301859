"""The configs that may be invented from an author's one, and which of them are worth compiling."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from typing import Any

from tilewright._autotune.space import LAUNCH_OPTIONS, Config, ConfigSpace, candidate_of, knobs_of
from tilewright._core.launch import Resources
from tilewright._core.search.neighbour_guide import Limits
from tilewright._core.search.walk import Walk
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Candidate, Trial
from tilewright._triton.source import digest
from tilewright._tuner.options import Options
from tilewright._tuner.tunable import SearchStart

Changes = dict[str, Any]  # new values of some knobs

# For one key, unless the author gives a time_budget_s. One who asks to explore waits for longer.
BUDGET_S = 8.0
AUTHORS_BUDGET_S = 30.0
AUTHORS_DETOURS = 2
HINTS = 2  # winners of nearby keys that are tried in the first step
# A kernel with less than this share of its program's time gets that step alone.
MINOR_SHARE = 0.02

MAX_WARPS = 32
MAX_STAGES = 8
USUAL_STAGES = 3
ASSEMBLER_OPTIONS = ("--register-usage-level=1", "--register-usage-level=10")
MAX_TILES_TO_TRADE = 3  # pairs of more would crowd a step

# An SM of NVIDIA's. Registers are given out in eights.
SM_REGISTERS = 2**16
SM_THREADS = 2048
MIN_REGISTERS = 32
# Above this, a quarter of the warps would spill most of their values, and compile for ten seconds.
MAX_REGISTERS_TO_QUARTER = 192

LAUNCH_US = 6.0  # a kernel this short is little more than its launch
# Shares of the card's bandwidth at which a kernel has nothing to gain. It can pass 1 while its
# writes stay in L2. Far above that, it touches only a part of its tensors, and nothing is known.
AT_THE_LIMIT = (0.85, 1.3)


def tiles_of(listed: Sequence[Config], start: Config, is_asked: bool) -> list[str]:
    """Name the integers that may be doubled and halved.

    They are those that the list varies, and any power of two if the author has asked to explore.
    """
    tiles = []
    for name, value in knobs_of(start).items():
        if name in LAUNCH_OPTIONS or type(value) is not int or value < 1:
            continue
        is_varied = any(knobs_of(config).get(name, value) != value for config in listed)
        if is_varied or (is_asked and value & (value - 1) == 0):
            tiles.append(name)
    return tiles


def has_nothing_to_gain(time_us: float, floor_us: float) -> bool:
    """`floor_us` is the time to read or write each of the kernel's arguments once."""
    least, most = AT_THE_LIMIT
    return time_us < LAUNCH_US or least <= floor_us / time_us <= most


def with_budget(options: Options) -> Options:
    default_s = AUTHORS_BUDGET_S if options.explore else BUDGET_S
    return replace(options, time_budget_s=options.time_budget_s or default_s)


@dataclass
class ExploredSpace(ConfigSpace):
    """Its list is one config, the start. Every other candidate is invented."""

    invents = True
    tiles: Collection[str] = ()
    launch_options: Collection[str] = ()  # those that may change
    is_allowed: Callable[[Config], bool] = lambda _: True  # by the author's pruner
    smem_bytes: int = 0  # the most that a program may use
    floor_us: float = 0.0  # to read or write each argument once
    others_us: float = 0.0  # that the program is known to spend in other kernels
    finalists: Sequence[Candidate] = ()  # if given, these race the start, and nothing is invented

    @cached_property
    def start(self) -> Candidate:
        return next(iter(self.configs))

    def is_invented(self, candidate: Candidate) -> bool:
        return candidate != self.start

    def changes(self, candidate: Candidate) -> Changes:
        return dict(sorted(set(candidate.params) - set(self.start.params)))

    def changes_layout(self, candidate: Candidate) -> bool:
        """Whether the user's code sees a change, and not the compiler alone."""
        return self.layout_of(candidate) != self.layout_of(self.start)

    def admits(self, candidate: Candidate) -> bool:
        if candidate == self.start:
            return True
        if self.finalists and candidate not in self.finalists:
            return False
        has_every_knob = dict(self.start.params).keys() <= dict(candidate.params).keys()
        may_change = self.changes(candidate).keys() <= {*self.tiles, *self.launch_options}
        return has_every_knob and may_change and self.is_allowed(self.config(candidate))

    def scope(self, effort: str) -> Scope:
        own = super().scope(effort)
        knobs = digest(sorted([*self.tiles, *self.launch_options, *map(str, self.finalists)]))
        return replace(own, configs=f"{own.configs} {knobs}")

    def is_covered_by(self, scope: Scope, entry: Entry) -> bool:
        return scope == self.scope(scope.effort)

    def guide(self, start: SearchStart) -> Walk:
        winners = dict.fromkeys(past.winner for past in start.past_searches)
        hints = [c for c in winners if self.is_invented(c) and self.admits(c)][:HINTS]

        def moves(leader: Trial) -> Sequence[Candidate]:
            if self.finalists:
                return list(filter(self.admits, self.finalists))
            if has_nothing_to_gain(leader.time_us, self.floor_us):
                return []
            if self.is_invented(leader.candidate) and leader.time_us < MINOR_SHARE * self.others_us:
                return []
            return hints + self.neighbours(leader.candidate, leader.resources)

        limits = Limits(self.options.max_trials, self.options.time_budget_s)
        detours = AUTHORS_DETOURS if self.options.explore else 0
        return Walk(self.start, moves, limits, detours, self._leaves_the_assembler)

    def _leaves_the_assembler(self, candidate: Candidate) -> bool:
        return self.changes(candidate).keys().isdisjoint(("maxnreg", "ptx_options"))

    def neighbours(self, candidate: Candidate, used: Resources | None = None) -> list[Candidate]:
        """List the configs one step away. What the candidate has `used` rules some in or out."""
        knobs = dict(candidate.params)
        # An invented limit on registers suits only the tile and the warps that it was made for.
        unlimited = {n: v for n, v in knobs.items() if n != "maxnreg"}
        unlimited |= {n: v for n, v in self.start.params if n == "maxnreg"}
        steps = [unlimited | changes for changes in self._other_shapes(knobs, used)]
        steps += [knobs | changes for changes in self._other_schedules(knobs, used)]
        found = dict.fromkeys(map(candidate_of, [*filter(_is_in_range, steps), unlimited]))
        return [c for c in found if c != candidate and self.admits(c)]

    def _other_shapes(self, knobs: Changes, used: Resources | None) -> Iterator[Changes]:
        """Change the tiles and the warps: alone, and together so that a thread's share stays."""
        warps = knobs.get("num_warps")
        more, fewer = ({"num_warps": 2 * warps}, {"num_warps": warps // 2}) if warps else ({}, {})
        spills = bool(used and used.spill_bytes)
        for name in self.tiles:
            doubled = {name: 2 * knobs[name]}
            if used and 2 * used.smem_bytes > self.smem_bytes and knobs.get("num_stages", 1) > 1:
                yield doubled | more | {"num_stages": knobs["num_stages"] - 1}
            yield doubled | more
            if not spills:
                yield doubled
            if knobs[name] % 2 == 0:
                yield {name: knobs[name] // 2}
                yield {name: knobs[name] // 2} | fewer
        has_room = not spills and (not used or 4 * used.smem_bytes <= self.smem_bytes)
        if self.options.explore and len(self.tiles) > 1 and has_room:
            # One config that merely works is often far too small, and each step is a wait.
            larger = {name: 2 * knobs[name] for name in self.tiles}
            if "num_stages" in knobs:
                larger["num_stages"] = max(knobs["num_stages"], USUAL_STAGES)
            yield from (larger, larger | more)
        if warps:
            yield from (more, {"num_warps": 4 * warps})
            if not spills:
                yield fewer
                # An author's walk has the steps to get there by halving, if that gains.
                is_light = not used or used.registers <= MAX_REGISTERS_TO_QUARTER
                if is_light and not self.options.explore:
                    yield {"num_warps": warps // 4}
            if not self.tiles and knobs.get("num_stages", 1) > 1:  # so the step has cores to spare
                shallower = {"num_stages": knobs["num_stages"] - 1}
                yield from (more | shallower, fewer | shallower)
        if len(self.tiles) <= MAX_TILES_TO_TRADE:
            for wider, narrower in permutations(self.tiles, 2):
                if knobs[narrower] % 2 == 0:
                    yield {wider: 2 * knobs[wider], narrower: knobs[narrower] // 2}

    def _other_schedules(self, knobs: Changes, used: Resources | None) -> Iterator[Changes]:
        if stages := knobs.get("num_stages"):
            yield from ({"num_stages": count} for count in (stages - 1, stages + 1, 1))
        if used and used.registers > MIN_REGISTERS:
            limits = self._register_limits(used, knobs["num_warps"])
            yield from ({"maxnreg": limit} for limit in limits)
            yield from ({"ptx_options": option} for option in ASSEMBLER_OPTIONS)

    def _register_limits(self, used: Resources, warps: int) -> Iterator[int]:
        """Find the limits on a thread's registers at which more programs fit on an SM."""
        threads = 32 * warps
        resident = SM_REGISTERS // (threads * (used.registers + -used.registers % 8))
        most = min(SM_THREADS // threads, self.smem_bytes // max(used.smem_bytes, 1))
        for programs in (resident + 1, resident + 1 + resident // 2, 2 * resident):
            if resident < programs <= most:
                yield SM_REGISTERS // (programs * threads) // 8 * 8


def _is_in_range(knobs: Changes) -> bool:
    warps, stages = knobs.get("num_warps", 1), knobs.get("num_stages", 1)
    return bool(1 <= warps <= MAX_WARPS and 1 <= stages <= MAX_STAGES)
