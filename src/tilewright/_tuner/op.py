"""Makes an op's `Task` tunable: the model ranks its candidates, and fp64 checks the winner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.errors import NoKernelError
from tilewright._core.launch import Resources
from tilewright._core.model.calibration import constants_for
from tilewright._core.patches import LOST_KERNELS
from tilewright._core.search.agreement import Finding
from tilewright._core.search.model_guide import BUDGETS, ModelGuide
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Final
from tilewright._core.store.entry import Scope
from tilewright._core.store.folder import Store
from tilewright._core.trial import Candidate, PatchError, Trial
from tilewright._gpu.program import is_compiled, start_compiling, wait_for_binaries
from tilewright._gpu.timer import Run
from tilewright._tuner.check import Checker
from tilewright._tuner.keys import store_key
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.stopwatch import Stopwatch
from tilewright._tuner.task import Harness, Task
from tilewright._tuner.tunable import Build, Runner, SearchStart, Space, Tunable, Urgency

MAX_HEAD_STARTS = 2  # other cards' winners that a search also tries


class OpSpace(Space):
    """An op's kernels and PyTorch's own calls, as far as the `backends` setting allows them."""

    def __init__(
        self, task: Task[Any], backends: tuple[str, ...], effort: str, reuses: bool = True
    ) -> None:
        """If it `reuses`, a search prefers the kernels that are compiled or on their way."""
        self._task, self._backends, self._effort, self._reuses = task, backends, effort, reuses

    @cached_property
    def _ranking(self) -> Sequence[Estimate]:
        return self._task.rank(self._backends, self._effort)

    def seeds(self) -> Sequence[Estimate]:
        ranking = self._ranking
        if LOST_KERNELS:
            ranking = [e for e in ranking if not is_lost(self._task, e.candidate)]
        if not ranking:
            advice = "add torch to the backends setting to fall back on PyTorch"
            if self._task.problem.batch_invariant:
                advice = "batch_invariant needs one, and triton among the backends"
            raise NoKernelError(
                f"no Triton kernel can run {self._task} on {self._task.device.name}; {advice}"
            )
        return ranking

    @property
    def is_whole(self) -> bool:  # type: ignore[override]
        return len(self.seeds()) == len(self._ranking)

    def admits(self, candidate: Candidate) -> bool:
        is_valid = candidate.backend in self._backends and self._task.admits(candidate)
        return is_valid and not is_lost(self._task, candidate)

    def guide(self, start: SearchStart) -> ModelGuide:
        task, ranking = self._task, self.seeds()
        # The interpreter's times mean nothing, so it spends as little as it can on them.
        budget = BUDGETS["quick" if task.device.interpreted else start.effort]
        if budget:
            budget = replace(budget, first_binaries=budget.first_binaries - task.count_helpers())
        if budget and start.in_background:
            budget = replace(budget, later_binaries=0)
        uncertainty = constants_for(task.device).uncertainty
        guide = ModelGuide(ranking, budget, self._is_compiled, uncertainty)
        winners = list(dict.fromkeys(past.winner for past in start.past_searches))
        guide.start_with(winners[:MAX_HEAD_STARTS])
        return guide

    def scope(self, effort: str) -> Scope:
        return Scope(self._backends, effort)

    def _is_compiled(self, candidate: Candidate) -> bool:
        return self._reuses and is_compiled(self._task.plan(candidate), self._task.device)


class OpTunable(Tunable):
    """An op's problem. Its candidates run on inputs of their own, so there is nothing to guard."""

    waits_for_all = True  # the model has already left out what is not worth compiling
    rests = False  # between launches, as a long sweep would otherwise throttle the GPU

    def __init__(
        self, task: Task[Any], where: torch.device | None, reuses: bool = True, subject: str = ""
    ) -> None:
        """`where` is None for a card that is only described. `subject` names it in messages."""
        config = settings.current()
        self.task, self.device, self._subject = task, task.device, subject
        self.where, self._is_here = where or torch.device("meta"), where is not None
        self.key = store_key(task)
        self.space = OpSpace(task, config.backends, config.effort, reuses)
        self.may_search = not task.must_repeat()
        self.private_store = None if where else Store(config.store, persists=False)

    def __str__(self) -> str:
        return self._subject or str(self.task)

    @cached_property
    def needs_search(self) -> bool:  # type: ignore[override]
        if not self._is_here:
            return False
        config = settings.current()
        return self.task.times_sole_candidate or self.task.count(config.backends, config.effort) > 1

    def must_repeat(self) -> bool:
        return self.task.must_repeat()

    def build(self, candidates: Sequence[Candidate], urgency: Urgency) -> dict[Candidate, Build]:
        is_urgent, builds = urgency is Urgency.CALL, {}
        for candidate in sorted(candidates):  # PyTorch's go first: loading cuBLAS is a wait to hide
            builds[candidate] = Build(
                start_compiling(self.task.plan(candidate), self.device, is_urgent)
            )
        return builds

    def load(self, candidate: Candidate) -> Resources | None:
        if is_lost(self.task, candidate):
            raise PatchError("it needs a patch that does not work")
        binaries = wait_for_binaries(
            self.build([candidate], Urgency.CALL)[candidate].jobs, self.device
        )
        return binaries[-1].resources if binaries else None

    def bind(self, candidate: Candidate, build: Build) -> Runner:
        binaries = wait_for_binaries(build.jobs, self.device)
        run = self.harness.bind(candidate)
        compile_times_s = [binary.compile_s for binary in binaries]
        resources = binaries[-1].resources if binaries else None
        return Runner(run, lambda _: run(), compile_times_s, resources)

    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        return _ByFp64(self, memory, runs)

    def stopwatch(self, memory: Memory) -> "OpStopwatch":
        return OpStopwatch(self.device, self.where, self.rests)

    def fallback(self) -> Estimate | None:
        return None if self.task.problem.batch_invariant else pytorchs_own(self.task)

    def workload_entry(self) -> dict[str, Any]:
        return workload_entry(self.task)

    @cached_property
    def harness(self) -> Harness:
        return self.task.harness(self.where)


class OpStopwatch(Stopwatch):
    """Takes no sample as a candidate arrives, so that a whole batch is first timed in turns."""

    def __init__(self, device: Device, where: torch.device, rests: bool) -> None:
        super().__init__(device, where, reset=None)
        self._rests = rests

    def add(self, candidate: Candidate, run: Run, known: Trial | None) -> tuple[float, ...]:
        self._runs[candidate] = run
        return ()

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        if self._device.interpreted:  # whose launches are slow, and whose times mean nothing
            rounds = min(rounds, 1)
        samples = super().sample(candidates, rounds)
        if self._rests and samples:
            self.timer.rest_us = 2 * min(map(min, samples))
        return samples

    def final(self, effort: str) -> Final:
        return self._terms(effort)


class _ByFp64(Checker):
    def __init__(
        self, tunable: OpTunable, memory: Memory, runs: Mapping[Candidate, GuardedRun]
    ) -> None:
        self._tunable, self._memory, self._runs = tunable, memory, runs

    def warm_up(self) -> None:
        self._tunable.harness.check(lambda: None)

    def check(self, leader: Candidate) -> Finding:
        return Finding(self._tunable.harness.check(lambda: self._runs[leader](self._memory)))


def is_lost(task: Task[Any], candidate: Candidate) -> bool:
    """Whether a candidate has a kernel that needs a patch which does not work."""
    if not LOST_KERNELS:
        return False
    return any(launch.kernel in LOST_KERNELS for launch in task.plan(candidate).launches)


def pytorchs_own(task: Task[Any]) -> Estimate:
    """Pick PyTorch's call for a task. Of two that look equally fast, the plainer sorts first."""
    time_us, candidate = min((us, c) for c, us in task.vendors(has_rivals=False).items())
    return Estimate(candidate, time_us)


def workload_entry(task: Task[Any]) -> dict[str, Any]:
    key = task.key()
    return {
        "op": key["op"],
        "problem": key["problem"],
        "times_sole_candidate": task.times_sole_candidate,
    }
