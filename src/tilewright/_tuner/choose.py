"""`choose` gives the candidate that will run an op's problem."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from tilewright._core import settings, workload_log
from tilewright._core.errors import NoKernelError, NotTunedError
from tilewright._core.model.calibration import constants_for
from tilewright._core.patches import LOST_KERNELS
from tilewright._core.search import buckets
from tilewright._core.search.model_guide import BUDGETS, ModelGuide
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import FINALS, Trials, search
from tilewright._core.store.bundle import open_store
from tilewright._core.store.difference import not_tuned
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, PatchError, Trial
from tilewright._gpu.probe import capturing
from tilewright._gpu.program import is_compiled, start_compiling, wait_for_binaries
from tilewright._torch.machinery import unobserved
from tilewright._tuner.keys import store_key
from tilewright._tuner.live_bench import LiveBench
from tilewright._tuner.policy import Miss, resolve
from tilewright._tuner.stored import (
    Shipped,
    is_lost,
    ranking_of,
    shipped,
    shipped_ranking,
    times_beside,
    winner_of,
    without_lost,
)
from tilewright._tuner.task import Task

MAX_HEAD_STARTS = 2  # other cards' winners that a search also tries

# In background mode, by store file and scope: whether the candidates have compiled.
_compiling: dict[Any, Callable[[], bool]] = {}


@dataclass(frozen=True)
class Choice:
    trial: Trial  # without samples if predicted
    source: Literal["measured", "stored", "predicted"]
    time_us: float
    torch_us: float | None = None  # PyTorch's best, if it was timed
    is_due: Callable[[], bool] | None = None  # in background mode: whether to choose again
    is_miss: bool = False  # in serve mode: PyTorch's own stands in

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate


def choose(task: Task[Any], where: torch.device | None) -> Choice:
    """If `where` is None, the card is only described, and the choice is a prediction."""
    miss = _OpMiss(task, where)
    if where and workload_log.is_on():
        workload_log.note(workload_entry(task))
    if miss.is_pinned:  # nothing will run, and a server comes here for each new size
        return resolve(miss)
    with unobserved(), settings.repeatable(task.must_repeat()):
        return resolve(miss)


def bucket_of(task: Task[Any]) -> Task[Any]:
    """This is what gets tuned for it, under the settings in force."""
    config = settings.current()
    rows = (config.row_axis or task.problem.row_axis) if config.buckets else ""
    return task.bucket(config.varying or rows)


def workload_entry(task: Task[Any]) -> dict[str, Any]:
    return _entry_of_bucket(bucket_of(task))


def _entry_of_bucket(bucket: Task[Any]) -> dict[str, Any]:
    key = bucket.key()
    described = {name: key[name] for name in ("op", "problem")}
    return described | {"times_sole_candidate": bucket.times_sole_candidate}


def pytorchs_own(task: Task[Any]) -> Choice:
    """Of its calls that look equally fast, the plainest has the first name."""
    time_us, candidate = min((us, c) for c, us in task.vendors(has_rivals=False).items())
    return Choice(Trial(candidate), "predicted", time_us, is_miss=True)


def start_early(task: Task[Any], reuses: bool = False) -> None:
    """This starts compiling what `choose` is going to need.

    If it `reuses`, kernels that are already on their way count as compiled, so there are fewer.
    """
    if (config := settings.current()).is_pinned:
        return
    miss = _OpMiss(task := bucket_of(task), torch.device("meta"))
    with settings.repeatable(task.must_repeat()):
        if not miss.stored(miss.load()):
            needed = [miss.ranking[0].candidate]
            if config.mode != "predict" and miss.may_search:
                needed = guide_for(task, miss.ranking, config.effort, reuses).first_candidates
            for candidate in needed:
                start_compiling(task.plan(candidate), task.device)


def is_settled(task: Task[Any]) -> bool:
    """Its winner or its bucket's is stored, or it has only one candidate."""
    miss = _OpMiss(task, torch.device("meta"))
    return miss.stored(miss.load()) is not None or miss.is_covered()


def rank(task: Task[Any], scope: Scope) -> Sequence[Estimate]:
    if ranking := ranking_of(task, scope):
        return ranking
    raise NoKernelError(
        f"no Triton kernel can run {task} on {task.device.name}; "
        "add torch to the backends setting to fall back on PyTorch"
    )


def guide_for(
    task: Task[Any], ranking: Sequence[Estimate], effort: str, reuses: bool = False
) -> ModelGuide:
    if budget := BUDGETS[effort]:
        budget = replace(budget, first_binaries=budget.first_binaries - task.count_helpers())
        if settings.current().mode == "background":
            budget = replace(budget, later_binaries=0)  # the call that times must not wait for one
    uncertainty = constants_for(task.device).uncertainty
    return ModelGuide(
        ranking, budget, lambda c: reuses and is_compiled(task.plan(c), task.device), uncertainty
    )


def _exactly() -> AbstractContextManager[None]:
    return settings.overriding(varying="", buckets=False)


class _OpMiss(Miss[Choice]):
    def __init__(self, task: Task[Any], where: torch.device | None) -> None:
        config = self._settings = settings.current()
        self._task, self._is_here = task, where is not None
        self.where, self.key = where or torch.device("meta"), store_key(task)
        self.store = open_store(config) if where else Store(config.store, persists=False)
        self.scope, self.bucket = Scope(config.backends, config.effort), bucket_of(task)
        self.may_search, self.is_pinned = not task.must_repeat(), config.is_pinned
        self._is_due: Callable[[], bool] | None = None  # its bucket's

    def __str__(self) -> str:
        return str(self._task)

    @cached_property
    def ranking(self) -> Sequence[Estimate]:
        return rank(self._task, self.scope)

    @cached_property
    def candidates(self) -> set[Candidate]:
        return {estimate.candidate for estimate in self.ranking}

    @cached_property
    def needs_search(self) -> bool:  # type: ignore[override]
        has_rivals = self._task.times_sole_candidate or len(self.ranking) > 1
        return self._is_here and has_rivals and self.bucket is self._task

    def stored(self, entry: Entry) -> Choice | None:
        may_use = self.may_search or self.is_pinned
        if not may_use or not (winner := winner_of(self._task, entry, self.scope)):
            return None
        trial = entry.trials[winner.candidate]
        return Choice(trial, "stored", trial.time_us, entry.torch_us)

    def is_covered(self) -> bool:
        if not self._is_here or self._shipped:
            return True
        if self.bucket is not self._task and not self.is_pinned:
            with _exactly():
                return is_settled(self.bucket)
        return not self.bucket.times_sole_candidate and len(rank(self.bucket, self.scope)) == 1

    def stand_in(self, entry: Entry) -> Choice:
        return pytorchs_own(self._task)

    def workload_entry(self) -> dict[str, Any]:
        return _entry_of_bucket(self.bucket)

    def not_tuned(self, entry: Entry) -> NotTunedError:
        """The settings that a winner holds for count as fields of its key."""

        def with_scope(key: dict[str, Any], scope: Scope) -> dict[str, Any]:
            return key | {"backends": ",".join(scope.backends), "effort": scope.effort}

        subject, key = str(self), store_key(self.bucket)
        if self.bucket is not self._task:
            subject, entry = f"{self.bucket}, the bucket of {self},", self.store.load(key)
        stored = [entry] if entry.winners else self.store.entries()
        keys = (with_scope(other.key, s) for other in stored for s in other.winners)
        error = not_tuned(subject, with_scope(key, self.scope), keys)
        with settings.overriding(buckets=True):
            advice = ". Its bucket has been tuned: set TILEWRIGHT_BUCKETS=1 to use that"
            return NotTunedError(f"{error}{advice}") if is_settled(self._task) else error

    def predictions(self, entry: Entry) -> Sequence[Estimate]:
        task = self._task
        if self.bucket is not task and (task.times_sole_candidate or len(self.ranking) > 1):
            return self._from_bucket()
        ranking = self.ranking
        if self.may_search and (preferred := self._winners_elsewhere(only_alike=True)):
            ranking = sorted(ranking, key=lambda estimate: estimate.candidate not in preferred)
        if capturing(self.where):  # cuBLAS cannot start up during a capture
            return sorted(ranking, key=lambda estimate: estimate.candidate.backend != "triton")
        is_hurried = self._settings.mode == "background" and self.needs_search and self.may_search
        if is_hurried and not is_compiled(task.plan(ranking[0].candidate), task.device, True):
            # PyTorch's own saves waiting for even one compilation.
            return sorted(ranking, key=lambda estimate: estimate.candidate.backend == "triton")
        return ranking

    def known_trials(self, entry: Entry) -> Trials:
        """What is wrong for a bucket is not trusted for its sizes either."""
        if self.bucket is self._task:
            return super().known_trials(entry)
        at_bucket = self._shipped or self.store.load(store_key(self.bucket))
        return at_bucket.trials | super().known_trials(entry)

    def compile(self, estimate: Estimate) -> Choice:
        if is_lost(self._task, estimate.candidate):
            raise PatchError("it needs a patch that does not work")
        device, plan = self._task.device, self._task.plan(estimate.candidate)
        binaries = wait_for_binaries(start_compiling(plan, device, urgent=True), device)
        trial = Trial(estimate.candidate, resources=binaries[-1].resources if binaries else None)
        return Choice(trial, "predicted", estimate.time_us, is_due=self._is_due)

    def compile_in_background(self, meanwhile: Choice) -> Choice:
        task = self._task
        plans = map(task.plan, guide_for(task, self.ranking, self.scope.effort).first_candidates)
        jobs = [job for plan in plans for job in start_compiling(plan, task.device)]

        def is_due() -> bool:
            while jobs and jobs[-1].done():
                jobs.pop()
            return not jobs

        _compiling[self.store.path(self.key), self.scope] = is_due
        return replace(meanwhile, is_due=is_due)

    def has_compiled(self) -> bool:
        return _compiling.get((self.store.path(self.key), self.scope), bool)()

    def search(self, entry: Entry, trials: Trials, journal: Journal) -> tuple[Trial, bool]:
        """If a kernel is lost on the way, the budget that it took goes to the others."""
        _compiling.pop((self.store.path(self.key), self.scope), None)
        while True:
            try:
                winner = self._race(trials, journal)
            except NoKernelError:
                if not self._drop_lost():
                    raise
            else:
                if not self._drop_lost():
                    return winner, False

    def save(self, change: Callable[[Entry], Entry]) -> Entry:
        """What won without its best rivals is not written, or it would outlast their loss."""
        whole = self._task.rank(self.scope.backends, self.scope.effort) if LOST_KERNELS else ()
        is_whole = len(whole) <= len(self.ranking)
        return self.store.update(self.key, change, publishes=is_whole)

    def _drop_lost(self) -> bool:
        if len(without_lost(self._task, self.ranking)) == len(self.ranking):
            return False
        del self.ranking, self.candidates
        return True

    def _race(self, trials: Trials, journal: Journal) -> Trial:
        # The interpreter's times mean nothing, so it spends as little as it can on them.
        effort = "quick" if self._task.device.interpreted else self.scope.effort
        guide = guide_for(self._task, self.ranking, effort, reuses=True)
        first = guide.first_candidates
        first += [c for c in self._winners_elsewhere() if c in self.candidates and c not in first]
        bench = LiveBench(self._task, self.where, [c for c in first if c not in trials], journal)
        return search(guide, bench, FINALS[effort], trials, guide.handicaps)

    def measured(self, entry: Entry, trials: Trials, took_s: float) -> Choice:
        trial = entry.trials[entry.winners[self.scope]]
        return Choice(trial, "measured", trial.time_us, entry.torch_us)

    def _from_bucket(self) -> Sequence[Estimate]:
        """One search serves a bucket. Its times correct the model, which ranks for each size."""
        if found := self._shipped:
            ranking = shipped_ranking(self._task, found.winners, self.scope)
            return buckets.fill_in(ranking, found.correction)
        with _exactly():
            chosen = choose(self.bucket, self.where)
        times_us, self._is_due = {chosen.candidate: chosen.time_us}, chosen.is_due
        if chosen.source != "predicted":
            times_us = times_beside(chosen.trial, self.store.load(store_key(self.bucket)).trials)
        ranking = [*self.ranking, *self._task.kernels_like(times_us)]
        correction = buckets.correction_of(rank(self.bucket, self.scope), times_us)
        return buckets.fill_in(ranking, correction)

    @cached_property
    def _shipped(self) -> Shipped | None:
        is_wanted = self.is_pinned and self.bucket is not self._task
        return shipped(self.bucket, self.store, self.scope) if is_wanted else None

    def _winners_elsewhere(self, only_alike: bool = False) -> list[Candidate]:
        """They won on other cards or builds. An alike card has the same architecture and SMs."""
        alike = {name: self.key["device"][name] for name in ("arch", "sm_count")}.items()
        entries, backends = self.store.counterparts(self.key), self.scope.backends
        cards = [(entry, entry.key["device"]) for entry in entries]
        near = [entry for entry, card in cards if isinstance(card, dict) and alike <= card.items()]
        entries = near if only_alike else near + entries
        winners = (c for e in entries for s, c in e.winners.items() if s.backends == backends)
        return list(dict.fromkeys(winners))[:MAX_HEAD_STARTS]
