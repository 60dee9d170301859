"""The one path from a problem to the candidate that will run it."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from tilewright._core import buckets, recorder, settings
from tilewright._core.bundle import open_store
from tilewright._core.calibration import constants_for
from tilewright._core.device import Device
from tilewright._core.difference import not_tuned
from tilewright._core.errors import NoKernelError, NotTunedError
from tilewright._core.journal import Journal, NotedTrials
from tilewright._core.model_guide import BUDGETS, ModelGuide
from tilewright._core.ranking import Estimate
from tilewright._core.record import Record, Scope, candidate_to_json
from tilewright._core.search import FINALS, all_failed, search, working
from tilewright._core.store import Store
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.probe import capturing
from tilewright._gpu.program import is_compiled, start_compiling, wait_for_binaries
from tilewright._torch.machinery import unobserved
from tilewright._triton.build import triton_build
from tilewright._tuner.live_bench import LiveBench
from tilewright._tuner.task import Task

logger = logging.getLogger("tilewright")

# Two searches at once would time each other. A hook may start one inside another.
SEARCHING = threading.RLock()
MAX_HEAD_STARTS = 2  # other cards' winners that a search also tries

# In background mode, by store file: whether the candidates have compiled.
_compiling: dict[Any, Callable[[], bool]] = {}


@dataclass(frozen=True)
class Choice:
    trial: Trial  # without samples if predicted
    source: Literal["measured", "stored", "predicted"]
    time_us: float
    torch_us: float | None = None  # PyTorch's best, if it was timed
    is_due: Callable[[], bool] | None = None  # in background mode: whether to choose again

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate


def choose(task: Task, where: torch.device) -> Choice:
    with unobserved(), settings.repeatable(task.must_repeat()):
        return _choose(task, where)


def _choose(task: Task, where: torch.device) -> Choice:
    config = settings.current()
    scope, store = Scope(config.backends, config.effort), open_store(config)
    if recorder.is_recording():
        _note(task.bucket(config.varying))
    key = store_key(task)
    if choice := _stored(task, record := store.load(key), scope):
        return choice
    if not task.times_sole_candidate and len(rank(task, scope)) == 1:
        return predict(task, scope)
    if (bucket := task.bucket(config.varying)) is not task:
        return _from_bucket(task, bucket, where, scope, store)
    if config.mode == "frozen":
        raise _not_tuned(task, store, record, scope)
    if config.mode == "predict" or task.must_repeat() or capturing(where):
        return predict(task, scope, capturing(where), _winners_elsewhere(task, store, scope, True))
    search_id = (store.path(key), scope)
    if config.mode == "background" and not _compiling.get(search_id, bool)():
        choice = _predict_and_compile(task, scope)
        _compiling[search_id] = choice.is_due or bool
        return choice
    _compiling.pop(search_id, None)
    with SEARCHING:
        record = store.load(key)  # another thread may have searched while this one waited
        try:
            return _stored(task, record, scope) or _measure(task, where, scope, store, record)
        except torch.OutOfMemoryError:
            logger.warning("too little free memory to tune %s; using a predicted choice", task)
    return predict(task, scope)


def start_early(task: Task, reuses: bool = False) -> None:
    """Starts compiling what `choose` is going to need.

    If it `reuses`, kernels that are already on their way count as compiled, so there are fewer.
    """
    with settings.repeatable(task.must_repeat()):
        _start_early(task, reuses)


def _start_early(task: Task, reuses: bool) -> None:
    config = settings.current()
    scope, task = Scope(config.backends, config.effort), task.bucket(config.varying)
    if not _stored(task, open_store(config).load(store_key(task)), scope):
        ranking = rank(task, scope)
        needed = [ranking[0].candidate]
        if config.mode != "predict" and not task.must_repeat():
            needed = _guide(
                task,
                ranking,
                scope.effort,
                lambda c: reuses and is_compiled(task.plan(c), task.device),
            ).opening
        for candidate in needed:
            start_compiling(task.plan(candidate), task.device)


def predict(
    task: Task, scope: Scope, ours_first: bool = False, preferred: Collection[Candidate] = ()
) -> Choice:
    """The model's first pick that compiles and fits, after any `preferred`. Needs no GPU."""
    ranking = rank(task, scope)
    if preferred:
        ranking = sorted(ranking, key=lambda estimate: estimate.candidate not in preferred)
    if ours_first:  # cuBLAS cannot start up while a CUDA graph is being captured
        ranking = sorted(ranking, key=lambda estimate: estimate.candidate.backend != "triton")
    return _first_that_fits(task, ranking)


def _from_bucket(
    task: Task, bucket: Task, where: torch.device, scope: Scope, store: Store
) -> Choice:
    """One search serves a bucket. Its times correct the model, which ranks for each size."""
    with settings.overriding(varying=""):
        chosen = choose(bucket, where)
    times_us = {chosen.candidate: chosen.time_us}
    if chosen.source != "predicted":
        trials = store.load(store_key(bucket)).trials
        # The winner beat the others in a longer race than the one that gave their times.
        floor_us = chosen.time_us * buckets.WINNERS_LEAD
        times_us = {c: max(trials[c].time_us, floor_us) for c in working(trials, trials)} | times_us
    ranking = buckets.fill_in(rank(task, scope), rank(bucket, scope), times_us)
    return replace(_first_that_fits(task, ranking), is_due=chosen.is_due)


def _first_that_fits(task: Task, ranking: Sequence[Estimate]) -> Choice:
    failures = []
    for candidate, time_us, *_ in ranking:
        try:
            futures = start_compiling(task.plan(candidate), task.device, urgent=True)
            binaries = wait_for_binaries(futures, task.device)
        except CandidateError as error:
            failures.append(Trial(candidate, error.status, str(error)))
        else:
            resources = binaries[-1].resources if binaries else None
            return Choice(Trial(candidate, resources=resources), "predicted", time_us)
    raise all_failed(failures)


def store_key(task: Task) -> dict[str, Any]:
    return {**task.key(), **platform_key(task.device)}


def platform_key(device: Device) -> dict[str, Any]:
    return {
        "device": {"name": device.name, "arch": device.target.arch, "sm_count": device.sm_count},
        **builds_key(),
    }


def builds_key() -> dict[str, Any]:
    return {"triton": triton_build(), "torch": str(torch.__version__)}


def _note(task: Task) -> None:
    key = task.key()
    described = {name: key[name] for name in ("op", "problem")}
    recorder.note(described | {"times_sole_candidate": task.times_sole_candidate})


def _winners_elsewhere(
    task: Task, store: Store, scope: Scope, only_alike: bool = False
) -> list[Candidate]:
    """For other cards or builds; if `only_alike`, of the same architecture and number of SMs."""
    key = store_key(task)
    alike = {name: key["device"][name] for name in ("arch", "sm_count")}.items()
    records = store.counterparts(key)
    near = [
        r for r in records if isinstance(card := r.key["device"], dict) and alike <= card.items()
    ]
    records = near if only_alike else near + records
    winners = (c for r in records for s, c in r.winners.items() if s.backends == scope.backends)
    return list(dict.fromkeys(winners))[:MAX_HEAD_STARTS]


def announce(subject: str, chosen: Trial, trials: dict[Candidate, Trial], took_s: float) -> None:
    for trial in trials.values():
        if trial.reason:
            is_grave = trial.status in (Status.WRONG, Status.FATAL)
            level = logging.WARNING if is_grave else logging.INFO
            logger.log(level, "%s: rejected %s: %s", subject, trial.candidate, trial.reason)
    message = (
        f"tuned {subject} in {took_s:.2f} s: {chosen.candidate} "
        f"({chosen.time_us:.1f} us, best of {len(trials)})"
    )
    logger.info(message)
    if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
        print(f"tilewright: {message}")
    if os.environ.get("TILEWRIGHT_PRINT_JSON") == "1":
        line = {"tuned": subject, "choice": candidate_to_json(chosen.candidate)}
        figures = {"time_us": chosen.time_us, "trials": len(trials), "took_s": took_s}
        print(json.dumps(line | figures), file=sys.stderr)


def _predict_and_compile(task: Task, scope: Scope) -> Choice:
    """PyTorch's own, where that is allowed, saves waiting for even one compilation."""
    ranking = rank(task, scope)
    vendors = [estimate for estimate in ranking if estimate.candidate.backend != "triton"]
    if vendors and not is_compiled(task.plan(ranking[0].candidate), task.device, finished=True):
        choice = Choice(Trial(vendors[0].candidate), "predicted", vendors[0].time_us)
    else:
        choice = predict(task, scope)
    plans = map(task.plan, _guide(task, ranking, scope.effort).opening)
    jobs = [job for plan in plans for job in start_compiling(plan, task.device)]

    def is_due() -> bool:
        while jobs and jobs[-1].done():
            jobs.pop()
        return not jobs

    return replace(choice, is_due=is_due)


def _not_tuned(task: Task, store: Store, record: Record, scope: Scope) -> NotTunedError:
    """Takes the settings that a winner holds for as fields of its key."""

    def with_scope(key: dict[str, Any], scope: Scope) -> dict[str, Any]:
        return key | {"backends": ",".join(scope.backends), "effort": scope.effort}

    stored = [record] if record.winners else store.records()
    keys = (with_scope(other.key, s) for other in stored for s in other.winners)
    return not_tuned(str(task), with_scope(record.key, scope), keys)


def rank(task: Task, scope: Scope) -> Sequence[Estimate]:
    if ranking := task.rank(scope.backends, scope.effort):
        return ranking
    raise NoKernelError(
        f"no Triton kernel can run {task} on {task.device.name}; "
        "add torch to the backends setting to fall back on PyTorch"
    )


def _guide(
    task: Task,
    ranking: Sequence[Estimate],
    effort: str,
    is_compiled: Callable[[Candidate], bool] = lambda _: False,
) -> ModelGuide:
    if budget := BUDGETS[effort]:
        budget = replace(budget, first_binaries=budget.first_binaries - task.count_helpers())
        if settings.current().mode == "background":
            budget = replace(budget, later_binaries=0)  # the call that times must not wait for one
    return ModelGuide(ranking, budget, is_compiled, constants_for(task.device).doubt)


def _stored(task: Task, record: Record, scope: Scope) -> Choice | None:
    """The winner of a search at least as thorough, if the space still offers it."""
    for effort in reversed(settings.EFFORTS[settings.EFFORTS.index(scope.effort) :]):
        winner = record.winners.get(Scope(scope.backends, effort))
        if winner and any(winner == e.candidate for e in task.rank(scope.backends, effort)):
            return _recorded(record, winner, "stored")
    return None


def _recorded(record: Record, winner: Candidate, source: Literal["measured", "stored"]) -> Choice:
    return Choice(record.trials[winner], source, record.trials[winner].time_us, record.torch_us)


def _measure(task: Task, where: torch.device, scope: Scope, store: Store, known: Record) -> Choice:
    start = time.perf_counter()
    ranking = rank(task, scope)
    # The interpreter's times mean nothing, so it spends as little as it can on them.
    effort = "quick" if task.device.interpreted else scope.effort
    guide = _guide(task, ranking, effort, lambda c: is_compiled(task.plan(c), task.device))
    offered = set(guide.order)
    elsewhere = _winners_elsewhere(task, store, scope)
    guide.opening += [c for c in elsewhere if c in offered and c not in guide.opening]
    with closing(journal := Journal(store.path(known.key))):
        earlier = known.trials | journal.recover()
        # Failures may have been the machine's (a full disk, no memory), so those are tried anew.
        valid = {c: earlier[c] for c in working(earlier, earlier) if c in offered}
        trials = NotedTrials(valid, journal)
        bench = LiveBench(task, where, [c for c in guide.opening if c not in earlier])
        winner = search(guide, bench, FINALS[effort], trials)

    def merge(stored: Record) -> Record:
        if stored.winners.get(scope) not in offered:
            stored.winners.pop(scope, None)
        return stored.merged(trials, scope, winner.candidate)

    record = store.update(known.key, merge)
    journal.discard()
    choice = _recorded(record, record.winners[scope], "measured")
    announce(str(task), choice.trial, trials, time.perf_counter() - start)
    return choice
