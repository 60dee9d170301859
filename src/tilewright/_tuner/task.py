"""A `Task` is an op's problem on one device, with all that tuning it takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import nan
from typing import Any, ClassVar, Generic, TypeVar

import torch

from tilewright._core.device import Device
from tilewright._core.launch import Plan
from tilewright._core.model.work import Work
from tilewright._core.problem import Problem
from tilewright._core.search.ranking import Ranking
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

    @abstractmethod
    def kernels(self, effort: str) -> Ranking:
        """These are our candidates, each with a predicted time."""

    @abstractmethod
    def plan_for(self, problem: P, candidate: Candidate) -> Plan: ...

    @abstractmethod
    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        """These are PyTorch's candidates, each with a guess of its time."""

    @abstractmethod
    def torch_route(self, candidate: Candidate, where: torch.device) -> Route: ...

    @abstractmethod
    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        """These are random values for every slot, outputs included."""

    @abstractmethod
    def find_fault(self, values: list[Any], result: Any) -> str | None:
        """This compares a route's result with an exact one, and says what is wrong, if anything."""

    def __str__(self) -> str:
        return str(self.problem)

    def key(self) -> dict[str, Any]:
        return {"op": self.op, "problem": self.problem.key(), "source": self.version}

    def must_repeat(self) -> bool:
        """If PyTorch has been asked for the same bits in every run, no time may count."""
        return is_deterministic()

    def bucket(self: T, varying: str) -> T:
        task = type(self)(self.problem.bucketed(varying), self.device) if varying else self
        return self if task.problem == self.problem else task

    def with_rows(self: T, rows: int) -> T:
        return type(self)(self.problem.with_rows(rows), self.device)

    def rank(self, backends: tuple[str, ...], effort: str) -> Ranking:
        ours = self.kernels(effort) if "triton" in backends else Ranking.of({})
        return ours + Ranking.of(self.vendors(bool(ours)) if "torch" in backends else {})

    def kernels_like(self, candidates: Iterable[Candidate]) -> Ranking:
        """These run the binaries of another size's candidates, which the space may not offer.

        An op need give none if all its sizes have much the same space.
        """
        return Ranking.of({})

    def typical(self, candidates: Iterable[Candidate]) -> P:
        """The result is priced in place of all the sizes on which these candidates run alike."""
        return self.problem

    def typical_rows(self, candidates: Iterable[Candidate]) -> Iterable[int]:
        """These sizes of this bucket lead to each `typical` problem that stands for several."""
        return ()

    def plan(self, candidate: Candidate) -> Plan:
        return Plan(()) if candidate.backend == "torch" else self.plan_for(self.problem, candidate)

    def count_helpers(self) -> int:
        """Candidates may compile this many kernels beside their own, such as a copy."""
        return 0

    def work(self, candidates: Sequence[Candidate]) -> Work | None:
        """An op that the model prices describes these kernels of ours to it."""
        return None

    def rejected(self, effort: str) -> dict[Candidate, str]:
        """The space leaves these out, each for the rule that is named."""
        return {}

    def harness(self, where: torch.device) -> "Harness":
        return Harness(self, where)


class Harness:
    """It has random inputs, since the caller's may be zeros: those run faster and hide mistakes."""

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
