"""Checks candidates against one that counts as right: the author's, the first, or `verify`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._core.search.agreement import Relation, overall
from tilewright._core.trial import Candidate, CandidateError, Status
from tilewright._gpu import closeness
from tilewright._gpu.snapshot import spare_copy
from tilewright._tuner.check import CannotCheckError, Comparison, describe_gap
from tilewright._tuner.memory import GuardedRun, Memory, Outcome, Output
from tilewright._tuner.results import Results, copies, has_tensors, tensors_returned


class ByAuthor(Comparison):
    """Compares each invented config with the author's own, from poisoned outputs. None votes."""

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        authors: Candidate,
        reference: Callable[[], GuardedRun],
        changes_tile: Callable[[Candidate], bool],
    ) -> None:
        """`reference` gives the run of the author's config, which may not be among `runs`."""
        super().__init__(memory, runs, scratch)
        self._authors, self._reference, self._changes_tile = authors, reference, changes_tile
        self._expected: Results | None = None
        self._is_telling = False

    def record(self, candidate: Candidate, outcome: Outcome) -> str | None:
        if candidate == self._authors:
            return None
        if self._expected is None:
            self._memory.poison_outputs()
            results = self._results(self._memory.run(self._reference()))
            self._expected, self._is_telling = copies(results), self._are_telling(results)
            outcome = self._memory.run(self._runs[candidate])
        if self._changes_tile(candidate) and not self._is_telling:
            raise CandidateError(Status.SKIPPED, "outputs of zeros or NaNs cannot prove a tile")
        relations = self._relate_each(self._expected, self._results(outcome))
        if overall(relations.values()) is not Relation.SAME:
            return "its results differ from those of the author's config"
        return None


class SameBits(Comparison):
    """Compares candidates with the first that has worked, and allows for no rounding."""

    allows_reuse = True

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        first: Candidate,
    ) -> None:
        super().__init__(memory, runs, scratch)
        self._first = first
        results = self._results(memory.run(runs[first]))
        self._expected, self._is_telling = copies(results), self._are_telling(results)

    def repeats(self) -> bool:
        """Whether the first candidate gives its own bits again."""
        return self._matches(self._first)

    def objection(self, candidate: Candidate) -> str | None:
        if not self._is_telling:
            return "bitwise: outputs of zeros or NaNs cannot show that it has the same bits"
        return None if self._matches(candidate) else f"bitwise: its bits are not {self._first}'s"

    def _matches(self, candidate: Candidate) -> bool:
        live = self._results(self._memory.run(self._runs[candidate]))
        return live.keys() == self._expected.keys() and all(
            closeness.are_identical(self._expected[place], live[place]) for place in live
        )


class ByReference(Comparison):
    """Compares every candidate with what the user's own function returns or writes."""

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        reference: GuardedRun,
    ) -> None:
        super().__init__(memory, runs, scratch)
        self._reference = reference
        self._expected: Results = {}

    def record(self, candidate: Candidate, outcome: Outcome) -> str | None:
        if not self._expected:
            self._expected = self._expect(self._with_poison(candidate, outcome))
            outcome = self._memory.run(self._runs[candidate])
        results = self._results(outcome)
        wanted = _returned_shapes(self._expected)
        if wanted and wanted != _returned_shapes(results):
            return f"it returns the shapes {_returned_shapes(results)}, and the reference {wanted}"
        for place, expected in self._expected.items():
            live = results[place]
            expected = expected.to(live.dtype)
            if self._relate(expected, live) is not Relation.SAME:
                return describe_gap(place, self._gap(expected, live), " from the reference")
        return None

    def _expect(self, first: Outcome) -> Results:
        """Run the reference, and match its results with those of a candidate's `first` run."""
        outputs = [place for place in self._results(first) if isinstance(place, Output)]
        changed = [output for output in outputs if not output.region.is_unchanged()]
        try:
            outcome = self._memory.run(self._reference)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CannotCheckError(f"verify raised {error!r}") from error
        returned = dict(enumerate(tensors_returned(outcome.returned)))
        if not has_tensors(outcome.returned):
            if not outputs and not returned:
                raise CannotCheckError("verify must return the tensors that are right")
            return copies(returned | {output: output.tensor for output in outputs})
        if has_tensors(first.returned):
            return copies(dict(returned.items()))
        return _as_outputs(outcome.returned, outputs, changed)


def _as_outputs(returned: Any, outputs: list[Output], changed: list[Output]) -> Results:
    """Match what a reference has returned with the tensors that the candidates write."""
    if isinstance(returned, Mapping):
        unknown = returned.keys() - {output.name for output in outputs}
        if unknown:
            raise CannotCheckError(
                f"verify returned {unknown.pop()!r}, which the kernel does not write"
            )
        return {o: _shaped_as(o, returned[o.name]) for o in outputs if o.name in returned}
    values = tensors_returned(returned)
    if len(values) != len(outputs):  # without the IR, every argument counts as an output
        outputs = changed
    if len(values) != len(outputs):
        raise CannotCheckError("verify must return a dict from outputs' names to their values")
    return {o: _shaped_as(o, value) for o, value in zip(outputs, values, strict=True)}


def _shaped_as(output: Output, value: Tensor) -> Tensor:
    shape = tuple(output.tensor.shape)
    if value.numel() != output.tensor.numel():
        raise CannotCheckError(
            f"verify returned a tensor of shape {tuple(value.shape)} for {output.name}, "
            f"which is {shape}"
        )
    return spare_copy(value.detach()).reshape(shape)


def _returned_shapes(results: Results) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for place, tensor in results.items() if isinstance(place, int)]
