"""Decides what happens to a problem that no memo knows. No other code reads the mode.

| Mode       | With a stored winner | Without one                                              |
|------------|----------------------|----------------------------------------------------------|
| tune       | runs it              | searches now                                             |
| background | runs it              | predicts, and searches once the candidates have compiled |
| predict    | runs it              | predicts                                                 |
| frozen     | runs it              | raises NotTunedError                                     |
| serve      | runs it              | runs the fallback, and counts a miss                     |

The last two are *pinned*: only stored results decide, so that every process chooses alike.
An optional search, as exploring is, runs only in `tune` mode, and lacking one is never a miss.
"""

import logging
import threading
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch

from tilewright._core import settings
from tilewright._core.counts import count_miss, remember_miss
from tilewright._core.errors import NotTunedError
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Trials
from tilewright._core.store import bundle
from tilewright._core.store.folder import Store
from tilewright._core.store.turn import turn_to_search
from tilewright._core.trial import Candidate
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.pool import POOL
from tilewright._gpu.probe import capturing
from tilewright._triton.launches import watching_launches
from tilewright._tuner import predict
from tilewright._tuner.measure import measure, note_gain
from tilewright._tuner.tunable import Build, Choice, SearchStart, Tunable, Urgency
from tilewright._tuner.winners import DETERMINISTIC, Winners

logger = logging.getLogger("tilewright")

# Two searches at once would time each other. A hook may start one inside another.
SEARCHING = threading.RLock()

_in_background: dict[Hashable, dict[Candidate, Build]] = {}  # by `_identity`


class Outlook(Enum):
    """Says what is going to decide a problem's candidate."""

    TIMES = auto()  # stored ones, or those of a search that is still to come
    MODEL = auto()
    NOTHING = auto()  # so it will be a miss


@watching_launches(None)  # a function that is being tuned may call us; a search guards itself
def resolve(tunable: Tunable) -> Choice:
    """Choose the candidate that runs a problem, and load it."""
    winners = _winners(tunable)
    # A trial's launches must run as they are given.
    with settings.overriding(explore=False) if settings.explores() else nullcontext():
        choice = _load_stored(tunable, winners) or _without_winner(tunable, winners)
    _warn_if_disputed(tunable, winners, choice)
    note_gain(tunable, choice)
    return choice


def lookup(tunable: Tunable) -> Choice | None:
    """Find a problem's stored winner. Nothing is priced, compiled or launched."""
    winners = _winners(tunable)
    choice = _stored(tunable, winners)
    if choice:
        _warn_if_disputed(tunable, winners, choice)
    return choice


def resolve_for_graph(tunable: Tunable) -> Choice | None:
    """Choose for a call that is only being traced. None leaves the timing to Inductor."""
    choice = lookup(tunable)
    if choice is None and (may_fall_back() or tunable.must_repeat() or tunable.is_bitwise):
        best = predict.guesses(tunable, _winners(tunable))[0]
        return predict.unloaded(best, is_miss=may_fall_back())
    return choice


def foresee(tunable: Tunable) -> Outlook:
    """Say what `resolve` is going to go by."""
    if keeps_to_store():
        is_settled = lookup(tunable) or not tunable.needs_search
        return Outlook.TIMES if is_settled else Outlook.NOTHING
    return Outlook.TIMES if _mode() != "predict" and tunable.may_search else Outlook.MODEL


def first_needed(tunable: Tunable) -> list[Candidate]:
    """List what `resolve` would start by compiling, for a problem with no stored winner."""
    if keeps_to_store() or _skips_search(tunable):
        return []
    winners = _winners(tunable)
    if foresee(tunable) is Outlook.MODEL:
        return [predict.guesses(tunable, winners)[0].candidate]
    return tunable.space.first_batch(_search_start(tunable, winners))


def known_trials(tunable: Tunable) -> Trials:
    return _winners(tunable).known_trials()


def _without_winner(tunable: Tunable, winners: Winners) -> Choice:
    if not tunable.needs_search or _skips_search(tunable):
        return _predict(tunable, winners)
    if keeps_to_store():
        return _miss(tunable, winners)
    if _mode() == "predict" or not tunable.may_search:
        return _predict(tunable, winners)
    if capturing(tunable.where):
        return replace(_predict(tunable, winners), is_provisional=True)
    if not tunable.is_optional:
        return _search_if_possible(tunable, winners)
    with SEARCHING, tunable.getting_ready():  # which starts a process that searches share
        return _search_if_possible(tunable, winners)


def _search_if_possible(tunable: Tunable, winners: Winners) -> Choice:
    if obstacle := tunable.obstacle():
        return replace(_predict(tunable, winners), obstacle=obstacle)
    if _mode() == "background" and not tunable.must_repeat():
        builds = _in_background.get(_identity(tunable, winners))
        if builds is None or not _are_complete(builds):
            return _compile_in_background(tunable, winners)
    with SEARCHING:
        try:
            return _search_in_turn(tunable, winners)
        except torch.OutOfMemoryError:
            logger.warning("too little free memory to tune %s; using a predicted choice", tunable)
        except CannotRestoreError as error:
            logger.warning("cannot tune %s, as %s; using a predicted choice", tunable, error)
    return _predict(tunable, winners)


def _skips_search(tunable: Tunable) -> bool:
    return tunable.is_optional and _mode() != "tune"


def _stored(tunable: Tunable, winners: Winners) -> Choice | None:
    efforts = [_effort(tunable)]
    if keeps_to_store():  # a timed winner is then as fixed as the first right candidate is
        efforts.insert(0, settings.current().effort)
    winner = winners.find(dict.fromkeys(efforts))
    if winner is None:
        return None
    trial = winners.entry.trials[winner]
    return Choice(trial, "stored", trial.time_us, winners.entry.trials)


def _load_stored(tunable: Tunable, winners: Winners) -> Choice | None:
    choice = _stored(tunable, winners)
    if choice is None:
        return None
    try:
        tunable.load(choice.candidate)
    except Exception as error:  # an argument outside the key may change what it compiles to
        failure = f"the stored winner of {tunable}, {choice.candidate}, no longer loads: {error}"
        if _mode() == "frozen" and not tunable.is_optional:
            count_miss()
            raise NotTunedError(f"mode is frozen, and {failure}") from error
        logger.log(logging.WARNING if may_fall_back() else logging.INFO, failure)
        return None
    return choice


def _miss(tunable: Tunable, winners: Winners) -> Choice:
    described = tunable.workload_entry()
    if described:
        remember_miss(described)
    if not may_fall_back():
        count_miss()
        raise winners.not_tuned(tunable.space.scope(settings.current().effort))
    fallback = tunable.fallback()
    if fallback:
        return predict.unloaded(fallback, is_miss=True)
    return replace(_predict(tunable, winners), is_miss=True)


def _predict(tunable: Tunable, winners: Winners, is_hurried: bool = False) -> Choice:
    estimates = predict.guesses(tunable, winners)
    if capturing(tunable.where):  # cuBLAS cannot start up during a capture
        ours_first = _ordered(estimates, ours_first=True)
        choice = predict.first_that_loads(tunable, ours_first, winners.known_trials())
        return replace(choice, is_provisional=ours_first[0].candidate != estimates[0].candidate)
    if is_hurried and any(estimate.candidate.backend == "torch" for estimate in estimates):
        (build,) = tunable.build([estimates[0].candidate], Urgency.BACKGROUND).values()
        if not build.done():  # PyTorch's own saves waiting for even one compilation
            estimates = _ordered(estimates, ours_first=False)
    return predict.first_that_loads(tunable, estimates, winners.known_trials())


def _ordered(estimates: Sequence[Estimate], ours_first: bool) -> list[Estimate]:
    return sorted(estimates, key=lambda e: (e.candidate.backend == "triton") != ours_first)


def _compile_in_background(tunable: Tunable, winners: Winners) -> Choice:
    meanwhile, identity = _predict(tunable, winners, is_hurried=True), _identity(tunable, winners)
    builds = _in_background.get(identity)
    if builds is None:
        batch = tunable.space.first_batch(_search_start(tunable, winners))
        builds = _in_background[identity] = tunable.build(batch, Urgency.BACKGROUND)
    else:
        unfinished = [c for c, build in builds.items() if build.is_partial and build.done()]
        builds |= tunable.build(unfinished, Urgency.BACKGROUND)
    return replace(meanwhile, is_due=lambda: all(build.done() for build in builds.values()))


def _are_complete(builds: dict[Candidate, Build]) -> bool:
    return all(build.done() and not build.is_partial for build in builds.values())


def _search_in_turn(tunable: Tunable, winners: Winners) -> Choice:
    """Search, unless another thread or process has done so while this one waited."""
    with turn_to_search(winners.path) as idle_ranks, POOL.borrowing(idle_ranks):
        winners.reload()
        if not _stored(tunable, winners):
            return _search(tunable, winners)
    # Loading the winner takes a while, which those who waited spend side by side.
    return _load_stored(tunable, winners) or _search(tunable, winners)


def _search(tunable: Tunable, winners: Winners) -> Choice:
    builds = _in_background.pop(_identity(tunable, winners), {})
    start = replace(_search_start(tunable, winners), compiled=list(builds))
    return measure(tunable, winners, start, builds)


def _search_start(tunable: Tunable, winners: Winners) -> SearchStart:
    return SearchStart(_effort(tunable), winners.past_searches(), _mode() == "background")


def _warn_if_disputed(tunable: Tunable, winners: Winners, choice: Choice) -> None:
    if tunable.definition is None:
        return
    if choice.source == "predicted":
        is_disputed = predict.past_winners(tunable, winners).get(choice.candidate, False)
    else:
        is_disputed = winners.entry.is_disputed(choice.candidate)
    if is_disputed:
        tunable.definition.warn_of_dispute(tunable.key)


def _winners(tunable: Tunable) -> Winners:
    name = tunable.definition.name if tunable.definition else None
    store = tunable.private_store or open_store(name)
    return Winners(tunable, store, is_read_only=keeps_to_store())


def _identity(tunable: Tunable, winners: Winners) -> Hashable:
    return winners.store.path(tunable.key), tunable.space.scope(_effort(tunable))


def _effort(tunable: Tunable) -> str:
    return DETERMINISTIC if tunable.must_repeat() else settings.current().effort


# What else follows from the mode.


def _mode() -> str:
    return settings.current().mode


def keeps_to_store() -> bool:
    """Whether only stored results decide, so that nothing is timed or written."""
    return _mode() in ("frozen", "serve")


def may_fall_back() -> bool:
    """Whether a call that has no kernel should run PyTorch's own, and not raise."""
    return _mode() == "serve"


def may_time_now(where: torch.device) -> bool:
    """Whether a call may stop to time something, as cuDNN does to choose its algorithm."""
    return _mode() == "tune" and not capturing(where)


def uses_buckets() -> bool:
    """Whether similar sizes share a result. A server's do, unless it says otherwise."""
    asked = settings.current().buckets
    return _mode() == "serve" if asked is None else asked


def open_store(kernel: str | None = None) -> Store:
    """Open the store of the ops, or of one of the user's kernels, behind the bundle if any."""
    return bundle.open_store(
        settings.current(), kernel, hides_folder=keeps_to_store(), survives_faults=may_fall_back()
    )


def repeatable_model(must_repeat: bool) -> AbstractContextManager[None]:
    """Leave a calibration out of the model inside the block, if it could make two runs differ.

    It comes of timing, and a bundle holds none.
    """
    is_left_out = settings.current().bundle if keeps_to_store() else must_repeat
    return settings.overriding(calibrated=False) if is_left_out else nullcontext()


def settings_of_graphs() -> dict[str, Any]:
    """Give the settings that a compiled graph runs under.

    A frozen one has buckets, as only the order of the calls decides which sizes Dynamo makes vary.
    """
    return {"buckets": True} if _mode() == "frozen" else {}


def without_fallback() -> AbstractContextManager[None]:
    """Make a miss raise inside the block, for work ahead of time that has no request to serve."""
    return settings.overriding(mode="frozen") if may_fall_back() else nullcontext()


def whatever_is_stored() -> AbstractContextManager[None]:
    """Have graphs take the form that they would be tuned in, and start no background work."""
    return nullcontext() if _mode() == "tune" else settings.overriding(mode="predict")
