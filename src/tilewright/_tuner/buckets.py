"""Chooses for an op's call. A size that varies takes its choice from the search of its bucket.

This is the step before `policy.resolve`, which knows nothing of buckets.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tilewright._core import settings, workload_log
from tilewright._core.device import Device
from tilewright._core.errors import NotTunedError
from tilewright._core.model.calibration import constants_for
from tilewright._core.problem import Problem
from tilewright._core.search import buckets
from tilewright._core.search.ranking import Estimate, Ranking
from tilewright._core.search.search import Trials, working
from tilewright._core.store.entry import Scope
from tilewright._core.store.folder import Store
from tilewright._core.trial import Candidate
from tilewright._torch.machinery import unobserved
from tilewright._tuner import op, policy, predict
from tilewright._tuner.keys import store_key
from tilewright._tuner.measure import note_gain
from tilewright._tuner.op import OpTunable
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright._tuner.tunable import Choice, Urgency

LEADING_SEEDS = 32
HERE = torch.device("meta")  # stands for the card of this machine, where nothing is going to run


class Shipped(NamedTuple):
    """All that the sizes of a bucket need of its stored results."""

    winners: list[Estimate]  # its own, and the next smaller bucket's
    trials: Trials
    correction: buckets.Correction


def choose(task: Task[Any], where: torch.device | None) -> Choice:
    """Pick the candidate that runs this problem.

    If `where` is None, the card is only described, and the choice is a prediction.
    """
    if where and workload_log.is_on():
        workload_log.note(workload_entry(task))
    with _choosing(task):
        own, bucket = OpTunable(task, where), bucket_of(task)
        if bucket is task or not own.needs_search or policy.lookup(own):
            return _resolve_exactly(own)
        return _from_bucket(own, bucket)


def recall(task: Task[Any], where: torch.device | None) -> Choice:
    """Pick as `choose` does, for a report: a stored winner is not compiled."""
    return policy.lookup(OpTunable(task, where)) or choose(task, where)


def foresee(task: Task[Any]) -> Outlook:
    """Say what is going to decide this problem's candidate, its bucket's results included."""
    outlook = policy.foresee(OpTunable(task, HERE))
    if outlook is Outlook.NOTHING and bucket_of(task) is not task:
        return policy.foresee(OpTunable(bucket_of(task), HERE))
    return outlook


def start_early(task: Task[Any], reuses: bool = False) -> None:
    """Start compiling what `choose` is going to need.

    If it `reuses`, kernels that are already on their way count as compiled, so there are fewer.
    """
    with policy.repeatable_model(task.must_repeat()):
        tunable = OpTunable(bucket_of(task), HERE, reuses)
        if not policy.lookup(tunable):
            tunable.build(policy.first_needed(tunable), Urgency.BACKGROUND)


def bucket_of(task: Task[Any]) -> Task[Any]:
    """Give the task that is tuned in this one's place, under the settings in force."""
    config = settings.current()
    rows = (config.row_axis or task.problem.row_axis) if policy.uses_buckets() else ""
    return task.bucket(config.varying or rows)


def workload_entry(task: Task[Any]) -> dict[str, Any]:
    return op.workload_entry(bucket_of(task))


@contextmanager
def _choosing(task: Task[Any]) -> Iterator[None]:
    # A server comes here for each new size, and runs nothing that a tracer could see.
    hidden = nullcontext() if policy.keeps_to_store() else unobserved()
    with hidden, policy.repeatable_model(task.must_repeat()):
        yield


def _resolve_exactly(tunable: OpTunable) -> Choice:
    try:
        return policy.resolve(tunable)
    except NotTunedError as error:
        with settings.overriding(buckets=True):
            bucket = bucket_of(tunable.task)
        if bucket is tunable.task or not policy.lookup(OpTunable(bucket, HERE)):
            raise
        advice = "Its bucket has been tuned: set TILEWRIGHT_BUCKETS=1 to use that"
        raise NotTunedError(f"{error}. {advice}") from None


def _from_bucket(own: OpTunable, bucket: Task[Any]) -> Choice:
    """Rank a size's candidates by the model, corrected by the times of its bucket's search."""
    task, where = own.task, own.where
    results = shipped(bucket) if policy.keeps_to_store() else None
    if results:
        ranking = buckets.fill_in(shipped_ranking(task, results.winners), results.correction)
        return predict.first_that_loads(own, ranking, results.trials | policy.known_trials(own))
    subject = f"{bucket}, the bucket of {task}," if policy.keeps_to_store() else ""
    at_bucket = OpTunable(bucket, where, subject=subject)
    chosen = policy.resolve(at_bucket)
    if chosen.is_miss:
        if fallback := own.fallback():
            return predict.unloaded(fallback, is_miss=True)
        return replace(predict.first_that_loads(own, own.space.seeds(), {}), is_miss=True)
    times_us = _times_beside(chosen)
    correction = buckets.correction_of(bucket.estimates(times_us), times_us)
    # All that was not timed is corrected alike, so only its first few can come to lead.
    ranking = [*own.space.seeds()[:LEADING_SEEDS], *task.estimates(vendors_of(task))]
    ranking += task.kernels_like(times_us, settings.current().effort)
    # What is wrong for a bucket is not trusted for its sizes either.
    known = policy.known_trials(at_bucket) | policy.known_trials(own)
    choice = predict.first_that_loads(own, buckets.fill_in(ranking, correction), known)
    return replace(choice, is_due=chosen.is_due, is_provisional=chosen.is_provisional)


def _times_beside(winner: Choice) -> dict[Candidate, float]:
    """List the times of a search. The winner keeps its lead, as it won a longer race."""
    floor_us, trials = winner.time_us * buckets.WINNERS_LEAD, winner.trials
    others_us = {c: max(trials[c].time_us, floor_us) for c in working(trials, trials)}
    return others_us | {winner.candidate: winner.time_us}


def shipped(bucket: Task[Any]) -> Shipped | None:
    """Read a bucket's stored results, or return None if it has no winner.

    A server asks for each new size, so what a bundle holds is kept. A folder may change.
    """
    config = settings.current()
    scope = Scope(config.backends, config.effort)
    identity = (type(bucket), bucket.problem, bucket.device, policy.open_store(), scope)
    return _from_bundle(*identity) or _read(bucket)


@lru_cache(maxsize=1024)
def _from_bundle(
    kind: type[Task[Any]], problem: Problem, device: Device, store: Store, scope: Scope
) -> Shipped | None:
    bucket = kind(problem, device)
    return _read(bucket) if store.ships(store_key(bucket)) else None


def _read(bucket: Task[Any]) -> Shipped | None:
    tunable = OpTunable(bucket, HERE)
    chosen = policy.lookup(tunable)
    if chosen is None:
        return None
    note_gain(tunable, chosen)
    times_us = _times_beside(chosen)
    estimates = bucket.estimates(times_us)
    winners = [estimate for estimate in estimates if estimate.candidate == chosen.candidate]
    rows = bucket.problem.rows or 0
    if rows > buckets.SIDES[0]:
        smaller = bucket.with_rows(rows // 2)
        below = policy.lookup(OpTunable(smaller, HERE))
        if below:
            winners += smaller.estimates([below.candidate])
    return Shipped(winners, chosen.trials, buckets.correction_of(estimates, times_us))


def vendors_of(task: Task[Any]) -> dict[Candidate, float]:
    backends = settings.current().backends
    return task.allowed_vendors(backends, "triton" in backends)


def shipped_ranking(task: Task[Any], winners: list[Estimate]) -> Sequence[Estimate]:
    """Rank PyTorch's own calls and the kernels of a bucket's `winners`, for one of its sizes.

    The model could find a faster kernel, but a request would wait for that to compile. This way
    `warm_up` knows every kernel that a server will need.
    """
    config, device = settings.current(), task.device
    typical = task.typical(winner.candidate for winner in winners)
    conditions = (config.backends, config.effort, constants_for(device))
    ranking = _among_winners(type(task), typical, device, tuple(winners), conditions)
    return ranking or OpTunable(task, HERE).space.seeds()[:1]


@lru_cache(maxsize=8192)  # pricing takes longer than all else that a new row count needs
def _among_winners(
    kind: type[Task[Any]],
    problem: Problem,
    device: Device,
    winners: tuple[Estimate, ...],
    conditions: object,
) -> list[Estimate]:
    task = kind(problem, device)
    vendors = vendors_of(task)
    ours = task.kernels_like([winner.candidate for winner in winners], settings.current().effort)
    wanted = {*map(buckets.code_of, winners), *vendors}
    return buckets.best_with(Ranking.of(vendors) + ours, wanted)
