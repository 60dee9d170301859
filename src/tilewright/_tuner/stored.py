"""These read what the store has for an op's problem, and for the buckets around it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.model.calibration import constants_for
from tilewright._core.patches import LOST_KERNELS
from tilewright._core.problem import Problem
from tilewright._core.search import buckets
from tilewright._core.search.ranking import Estimate, Ranking
from tilewright._core.search.search import Trials, working
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store
from tilewright._core.trial import Candidate, Trial
from tilewright._tuner.keys import store_key
from tilewright._tuner.task import Task


def winner_of(task: Task[Any], entry: Entry, scope: Scope) -> Estimate | None:
    """A winner serves if its search was at least as thorough, and the space still has it."""
    for effort in reversed(settings.EFFORTS[settings.EFFORTS.index(scope.effort) :]):
        if winner := entry.winners.get(enough := Scope(scope.backends, effort)):
            places = (e for e in ranking_of(task, enough) if e.candidate == winner)
            if estimate := next(places, None):
                return estimate
    return None


def ranking_of(task: Task[Any], scope: Scope) -> Sequence[Estimate]:
    """A server meets a bucket again with each new size in it, so there its ranking is kept."""
    if not settings.current().is_pinned:
        return without_lost(task, task.rank(scope.backends, scope.effort))
    kept = _ranking(type(task), task.problem, task.device, scope, constants_for(task.device))
    return without_lost(task, kept)


def is_lost(task: Task[Any], candidate: Candidate) -> bool:
    """Whether it has a kernel that needs a patch which does not work."""
    launches = task.plan(candidate).launches if LOST_KERNELS else ()
    return any(launch.kernel in LOST_KERNELS for launch in launches)


def without_lost(task: Task[Any], ranking: Sequence[Estimate]) -> Sequence[Estimate]:
    return [e for e in ranking if not is_lost(task, e.candidate)] if LOST_KERNELS else ranking


@lru_cache(maxsize=256)
def _ranking(
    kind: type[Task[Any]], problem: Problem, device: Device, scope: Scope, constants: object
) -> Sequence[Estimate]:
    return kind(problem, device).rank(scope.backends, scope.effort)


def times_beside(winner: Trial, trials: Trials) -> dict[Candidate, float]:
    """The winner beat the others in a longer race than the one that gave their times."""
    floor_us = winner.time_us * buckets.WINNERS_LEAD
    others_us = {c: max(trials[c].time_us, floor_us) for c in working(trials, trials)}
    return others_us | {winner.candidate: winner.time_us}


class Shipped(NamedTuple):
    """This is all that the sizes of a bucket need of its results."""

    winners: list[Estimate]  # its own, and the next smaller bucket's
    trials: Trials
    correction: buckets.Correction


def shipped(bucket: Task[Any], store: Store, scope: Scope) -> Shipped | None:
    """A server asks for each new size, so what a bundle holds is kept. A folder may change."""
    identity = (type(bucket), bucket.problem, bucket.device, store, scope)
    return _from_bundle(*identity) or _read(bucket, store, scope)


@lru_cache(maxsize=1024)
def _from_bundle(
    kind: type[Task[Any]], problem: Problem, device: Device, store: Store, scope: Scope
) -> Shipped | None:
    bucket = kind(problem, device)
    return _read(bucket, store, scope) if store.ships(store_key(bucket)) else None


def _read(bucket: Task[Any], store: Store, scope: Scope) -> Shipped | None:
    if not (winner := winner_of(bucket, entry := store.load(store_key(bucket)), scope)):
        return None
    times_us = times_beside(entry.trials[winner.candidate], entry.trials)
    correction = buckets.correction_of(ranking_of(bucket, scope), times_us)
    winners = [winner]
    if (rows := bucket.problem.rows or 0) > buckets.SIDES[0]:
        smaller = bucket.with_rows(rows // 2)
        winners += filter(None, [winner_of(smaller, store.load(store_key(smaller)), scope)])
    return Shipped(winners, entry.trials, correction)


def vendors_of(task: Task[Any], scope: Scope) -> dict[Candidate, float]:
    return task.vendors("triton" in scope.backends) if "torch" in scope.backends else {}


def shipped_ranking(task: Task[Any], winners: list[Estimate], scope: Scope) -> list[Estimate]:
    """A size keeps to the kernels of its bucket's shipped `winners`, and to PyTorch's own.

    So `warm_up` knows every kernel that a server will need, whatever sizes it is asked for.
    """
    typical, device = task.typical(winner.candidate for winner in winners), task.device
    ranking = _among_winners(type(task), typical, device, (*winners,), scope, constants_for(device))
    return ranking or [*ranking_of(task, scope)[:1]]


@lru_cache(maxsize=8192)  # pricing takes longer than all else that a new row count needs
def _among_winners(
    kind: type[Task[Any]],
    problem: Problem,
    device: Device,
    winners: tuple[Estimate, ...],
    scope: Scope,
    constants: object,
) -> list[Estimate]:
    vendors = vendors_of(task := kind(problem, device), scope)
    ranking = Ranking.of(vendors)
    if ours := [winner.candidate for winner in winners if winner.candidate.backend == "triton"]:
        ranking += task.kernels_like(ours) or task.kernels(scope.effort)
    return buckets.best_with(ranking, {*map(buckets.code_of, winners), *vendors})
