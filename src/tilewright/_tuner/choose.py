"""The one path from a problem to the candidate that will run it."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from tilewright._core import settings
from tilewright._core.errors import NoKernelError
from tilewright._core.record import Record, Scope
from tilewright._core.search import (
    BUDGETS,
    Estimate,
    all_failed,
    search,
    shortlist,
    without_long_shots,
)
from tilewright._core.store import Store
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.program import capturing, is_compiled, start_compiling, wait_for_binaries
from tilewright._triton.build import triton_build
from tilewright._tuner.live_bench import LiveBench
from tilewright._tuner.task import Task

logger = logging.getLogger("tilewright")

# Two searches at once would time each other.
_searching = threading.Lock()
_store_at = cache(Store)


@dataclass(frozen=True)
class Choice:
    trial: Trial  # without samples if predicted
    source: Literal["measured", "stored", "predicted"]
    time_us: float
    torch_us: float | None = None  # PyTorch's best, if it was timed

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate


def choose(task: Task, where: torch.device) -> Choice:
    config = settings.current()
    scope, store = Scope(config.backends, config.effort), _store_at(config.store)
    key = store_key(task)
    if choice := _stored(task, store.load(key), scope):
        return choice
    if config.mode == "predict" or capturing(where):
        return predict(task, scope, ours_first=capturing(where))
    with _searching:
        record = store.load(key)  # another thread may have searched while this one waited
        try:
            return _stored(task, record, scope) or _measure(task, where, scope, store, record)
        except torch.OutOfMemoryError:
            logger.warning("too little free memory to tune %s; using a predicted choice", task)
    return predict(task, scope)


def start_early(task: Task) -> None:
    """Starts compiling what `choose` is going to need."""
    config = settings.current()
    scope = Scope(config.backends, config.effort)
    if not _stored(task, _store_at(config.store).load(store_key(task)), scope):
        candidates = shortlist(_rank(task, scope), BUDGETS[scope.effort])
        for candidate in candidates[:1] if config.mode == "predict" else candidates:
            start_compiling(task.plan(candidate), task.device)


def predict(task: Task, scope: Scope, ours_first: bool = False) -> Choice:
    """The model's first pick that compiles and fits. Needs no GPU."""
    ranking = _rank(task, scope)
    if ours_first:  # cuBLAS cannot start up while a CUDA graph is being captured
        ranking.sort(key=lambda estimate: estimate.candidate.backend != "triton")
    failures = []
    for candidate, time_us, _ in ranking:
        try:
            futures = start_compiling(task.plan(candidate), task.device)
            binaries = wait_for_binaries(futures, task.device)
        except CandidateError as error:
            failures.append(Trial(candidate, error.status, str(error)))
        else:
            resources = binaries[-1].resources if binaries else None
            return Choice(Trial(candidate, resources=resources), "predicted", time_us)
    raise all_failed(failures)


def store_key(task: Task) -> dict[str, Any]:
    device = task.device
    return {
        **task.key(),
        "device": {"name": device.name, "arch": device.target.arch, "sm_count": device.sm_count},
        "triton": triton_build(),
        "torch": str(torch.__version__),
    }


def _rank(task: Task, scope: Scope) -> list[Estimate]:
    if ranking := task.rank(scope.backends, scope.effort):
        return ranking
    raise NoKernelError(
        f"no Triton kernel can run {task} on {task.device.name}; "
        "add torch to the backends setting to fall back on PyTorch"
    )


def _stored(task: Task, record: Record, scope: Scope) -> Choice | None:
    """The winner of a search at least as thorough, if the space still offers it."""
    for effort in reversed(settings.EFFORTS[settings.EFFORTS.index(scope.effort) :]):
        winner = record.winners.get(Scope(scope.backends, effort))
        if winner and any(winner == e.candidate for e in task.rank(scope.backends, effort)):
            return _recorded(record, winner, "stored")
    return None


def _recorded(record: Record, winner: Candidate, source: Literal["measured", "stored"]) -> Choice:
    timed = [trial for trial in record.trials.values() if trial.status is Status.OK]
    torch_us = min((t.time_us for t in timed if t.candidate.backend == "torch"), default=None)
    return Choice(record.trials[winner], source, record.trials[winner].time_us, torch_us)


def _measure(task: Task, where: torch.device, scope: Scope, store: Store, known: Record) -> Choice:
    start = time.perf_counter()
    ranking = _rank(task, scope)
    # The interpreter's times mean nothing, so it spends as little as it can on them.
    budget = BUDGETS["quick" if task.device.interpreted else scope.effort]
    offered = {estimate.candidate for estimate in ranking}
    ranking = without_long_shots(ranking, budget, lambda c: is_compiled(task.plan(c), task.device))
    expected = [c for c in shortlist(ranking, budget) if c not in known.trials]
    winner, trials = search(ranking, LiveBench(task, where, expected), budget, known.trials)

    def merge(stored: Record) -> Record:
        # The first to publish wins, so ranks that share a store end on one choice.
        winners = dict(stored.winners)
        if winners.get(scope) not in offered:
            winners[scope] = winner.candidate
        merged = stored.trials | trials
        winners = {s: c for s, c in winners.items() if merged[c].status is Status.OK}
        return Record(stored.key, merged, {scope: winner.candidate} | winners)

    record = store.update(known.key, merge)
    choice = _recorded(record, record.winners[scope], "measured")
    _announce(task, choice.trial, trials, time.perf_counter() - start)
    return choice


def _announce(task: Task, chosen: Trial, trials: dict[Candidate, Trial], took_s: float) -> None:
    for trial in trials.values():
        if trial.reason:
            level = logging.WARNING if trial.status is Status.WRONG else logging.INFO
            logger.log(level, "%s: rejected %s: %s", task, trial.candidate, trial.reason)
    message = (
        f"tuned {task} in {took_s:.2f} s: {chosen.candidate} "
        f"({chosen.time_us:.1f} us, best of {len(trials)})"
    )
    logger.info(message)
    if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
        print(f"tilewright: {message}")
