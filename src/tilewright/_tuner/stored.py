"""These read what the store has for an op's problem, and for the buckets around it."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.model.calibration import constants_for
from tilewright._core.problem import Problem
from tilewright._core.search import buckets
from tilewright._core.search.ranking import Estimate
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store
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
        return task.rank(scope.backends, scope.effort)
    return _ranking(type(task), task.problem, task.device, scope, constants_for(task.device))


@lru_cache(maxsize=256)
def _ranking(
    kind: type[Task[Any]], problem: Problem, device: Device, scope: Scope, constants: object
) -> Sequence[Estimate]:
    return kind(problem, device).rank(scope.backends, scope.effort)


def shipped_winners(bucket: Task[Any], store: Store, scope: Scope) -> list[Estimate]:
    """These are a bucket's winner, and the next smaller bucket's."""
    tasks = [bucket]
    if (rows := bucket.problem.rows or 0) > buckets.SIDES[0]:
        tasks.append(bucket.with_rows(rows // 2))
    return [*filter(None, (winner_of(t, store.load(store_key(t)), scope) for t in tasks))]


def shipped_codes(bucket: Task[Any], winners: list[Estimate], scope: Scope) -> set[Hashable]:
    """The sizes of a bucket keep to these: its shipped winners' and PyTorch's.

    So `warm_up` knows every kernel that a server will need, whatever sizes it is asked for.
    """
    vendors = bucket.vendors("triton" in scope.backends) if "torch" in scope.backends else {}
    return {*map(buckets.code_of, winners), *vendors}
