"""A `Task` is an op's problem on one device, with all that tuning it takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from math import nan
from typing import Any, ClassVar, Generic, TypeVar

import torch

from tilewright._core.device import Device
from tilewright._core.launch import Plan
from tilewright._core.model.work import Work
from tilewright._core.problem import Problem
from tilewright._core.search.ranking import Estimate, Ranking
from tilewright._core.settings import BACKENDS
from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._gpu.timer import Run
from tilewright._torch.switches import is_deterministic

Route = Callable[..., Any]  # takes a call's values, and gives its result or a tuple of them

P = TypeVar("P", bound=Problem)
T = TypeVar("T", bound="Task[Any]")


class Task(ABC, Generic[P]):
    op: ClassVar[str]  # its name and version, as its `OpSpec` has them
    version: ClassVar[str]
    output_slots: ClassVar[tuple[int, ...]]
    times_sole_candidate = False  # and so takes it in any mode, and stores nothing

    def __init__(self, problem: P, device: Device) -> None:
        self.as_given, self.device = problem, device
        self.problem: P = problem.canonical()
        self._plans: dict[Candidate, Plan] = {}

    @abstractmethod
    def kernels(self, effort: str) -> Ranking:
        """List our own candidates, each with a predicted time."""

    @abstractmethod
    def plan_for(self, problem: P, candidate: Candidate) -> Plan: ...

    @abstractmethod
    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        """List PyTorch's candidates, each with a guess of its time."""

    @abstractmethod
    def torch_route(self, candidate: Candidate, where: torch.device) -> Route: ...

    @abstractmethod
    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        """Make random values for every slot, outputs included."""

    @abstractmethod
    def find_fault(self, values: list[Any], result: Any) -> str | None:
        """Compare a route's result with an exact one, and say what is wrong, if anything."""

    def __str__(self) -> str:
        return str(self.problem)

    def key(self) -> dict[str, Any]:
        return {"op": self.op, "problem": self.problem.key(), "source": self.version}

    def must_repeat(self) -> bool:
        """Whether PyTorch has been asked for the same bits in every run, so no time may count."""
        return is_deterministic()

    def bucket(self: T, varying: str) -> T:
        task = type(self)(self.problem.bucketed(varying), self.device) if varying else self
        return self if task.problem == self.problem else task

    def with_rows(self: T, rows: int) -> T:
        return type(self)(self.problem.with_rows(rows), self.device)

    def allowed_vendors(
        self, backends: tuple[str, ...], has_rivals: bool
    ) -> dict[Candidate, float]:
        is_allowed = "torch" in backends and not self.problem.batch_invariant
        return self.vendors(has_rivals) if is_allowed else {}

    def rank(self, backends: tuple[str, ...], effort: str) -> Ranking:
        ours = self.kernels(effort) if "triton" in backends else Ranking.of({})
        return ours + Ranking.of(self.allowed_vendors(backends, bool(ours)))

    def count(self, backends: tuple[str, ...], effort: str) -> int:
        """Count the candidates that `rank` would list."""
        ours = self.count_kernels(effort) if "triton" in backends else 0
        return ours + len(self.allowed_vendors(backends, ours > 0))

    def admits(self, candidate: Candidate) -> bool:
        """Whether a stored candidate is valid for this problem, on offer today or not."""
        if candidate.backend == "triton":
            return self.admits_kernel(candidate)
        return candidate in self._every_vendor()

    def estimates(self, candidates: Collection[Candidate]) -> list[Estimate]:
        """Predict the times of just these candidates. One that is not valid is left out."""
        vendors = self._every_vendor()
        theirs = Ranking.of({c: time_us for c, time_us in vendors.items() if c in candidates})
        return list(self.price_kernels([c for c in candidates if c.backend == "triton"]) + theirs)

    def _every_vendor(self) -> dict[Candidate, float]:
        return self.allowed_vendors(BACKENDS, True) | self.allowed_vendors(BACKENDS, False)

    # An op with a large space has quicker ways to answer the next four.

    def count_kernels(self, effort: str) -> int:
        return len(self.kernels(effort))

    def admits_kernel(self, candidate: Candidate) -> bool:
        return bool(self.price_kernels([candidate]))

    def price_kernels(self, candidates: Collection[Candidate]) -> Ranking:
        offered = (e for e in self.kernels("exhaustive") if e.candidate in candidates)
        return Ranking.of({estimate.candidate: estimate.time_us for estimate in offered})

    def kernels_like(self, candidates: Collection[Candidate], effort: str) -> Ranking:
        """List the candidates that run the same binaries as another size's candidates do."""
        return self.price_kernels(candidates)

    def typical(self, candidates: Iterable[Candidate]) -> P:
        """Give the problem that is priced for all the sizes on which these candidates run alike."""
        return self.problem

    def typical_rows(self, candidates: Iterable[Candidate]) -> Iterable[int]:
        """List one size of this bucket for each `typical` problem that stands for several."""
        return ()

    def plan(self, candidate: Candidate) -> Plan:
        if candidate.backend == "torch":
            return Plan(())
        if candidate not in self._plans:  # planning is much of what a new size costs a server
            self._plans[candidate] = self.plan_for(self.problem, candidate)
        return self._plans[candidate]

    def plan_as_given(self, candidate: Candidate) -> Plan:
        """Plan for the caller's own layouts."""
        if self.as_given == self.problem:
            return self.plan(candidate)
        return self.plan_for(self.as_given, candidate)

    def count_helpers(self) -> int:
        """Count the kernels that candidates may compile beside their own, such as a copy."""
        return 0

    def work(self, candidates: Sequence[Candidate]) -> Work | None:
        """Describe these kernels of ours to the performance model, if it prices this op."""
        return None

    def rejected(self, effort: str) -> dict[Candidate, str]:
        """List the configs that the space leaves out, each with the rule that it breaks."""
        return {}

    def harness(self, where: torch.device) -> "Harness":
        return Harness(self, where)


class Harness:
    """Runs candidates on random inputs. The caller's may be zeros, which hide faults."""

    def __init__(self, task: Task[Any], where: torch.device) -> None:
        self._task, self._where = task, where
        self.values = task.sample_inputs(where, torch.Generator(where).manual_seed(0))

    def bind(self, candidate: Candidate) -> Run:
        task = self._task
        if candidate.backend == "torch":
            return partial(task.torch_route(candidate, self._where), *self.values)
        return partial(program.load(task.plan(candidate), task.device, self._where), self.values)

    def check(self, run: Run) -> str | None:
        outputs = [self.values[slot] for slot in self._task.output_slots]
        for out in outputs:
            out.fill_(nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
        made, written = run(), tuple(outputs) if outputs[1:] else outputs[0]
        return self._task.find_fault(self.values, written if made is None else made)
