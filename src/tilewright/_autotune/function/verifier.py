"""A function's outputs are compared with a reference's, or with those of its other configs."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.function.calls import Calls
from tilewright._autotune.function.memory import Output
from tilewright._core.errors import ArgumentError
from tilewright._core.search.comparison import (
    Relation,
    Verdict,
    Witnesses,
    compare_outputs,
    overall,
)
from tilewright._core.trial import Candidate
from tilewright._gpu.closeness import relate, tolerance
from tilewright._gpu.snapshot import digest
from tilewright._gpu.timer import Run

# These steer the compiler. Configs that differ in nothing else share a voice.
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class BadReferenceError(ArgumentError):
    """It says nothing about the config in hand."""


class FunctionVerifier(Witnesses):
    def __init__(
        self, calls: Calls, runs: Mapping[Candidate, Run], verify: bool | Callable[[], Any]
    ) -> None:
        super().__init__()
        self._calls, self._runs, self._verify = calls, runs, verify
        self._has_witnessed = False
        self._expected: list[Output] | None = None
        self._kept: tuple[Candidate, list[Output]] | None = None

    def witness(self, candidate: Candidate, outputs: list[Output]) -> str | None:
        """`outputs` are of the call just made. The result is how they differ from the reference."""
        if not self._verify:
            return None
        if not self._has_witnessed and self._calls.memory.poison_unchanged():
            outputs = self._outputs(candidate)
        self._has_witnessed = True
        if callable(self._verify):
            return self._against_reference(self._verify, outputs)
        self._digests[candidate] = tuple(_fingerprint(output.value) for output in outputs)
        return None

    def verdict(self, leader: Candidate) -> Verdict:
        if self._verify is not True:
            return Verdict()
        return compare_outputs(leader, self._digests, _layout_of, self._compare)

    def _against_reference(self, reference: Run, outputs: list[Output]) -> str | None:
        if self._expected is None:
            try:
                self._expected = self._calls.finish(reference).outputs
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise BadReferenceError(f"verify raised {error!r}") from error
            if not self._expected:
                raise BadReferenceError("verify must return the tensors that are right")
        if (found := _shapes(outputs)) != (wanted := _shapes(self._expected)):
            return f"it returns the shapes {found}, and the reference {wanted}"
        for place, (output, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            if self._relate(expected.value.to(output.value.dtype), output) is not Relation.SAME:
                return f"output {place} differs from the reference"
        return None

    def _relation(self, ours: Candidate, theirs: Candidate) -> Relation:
        if self._kept is None or self._kept[0] != ours:
            self._kept = None  # one copy at a time
            self._kept = (ours, self._outputs(ours))
        kept, outputs = self._kept[1], self._outputs(theirs)
        kinds = ([(o.value.shape, o.value.dtype) for o in side] for side in (kept, outputs))
        if next(kinds) != next(kinds):
            return Relation.DIFFERENT
        return overall(self._relate(a.value, b) for a, b in zip(kept, outputs, strict=True))

    def _outputs(self, candidate: Candidate) -> list[Output]:
        return self._calls.finish(self._runs[candidate]).outputs

    def _relate(self, value: Tensor, output: Output) -> Relation:
        memory, dtype = self._calls.memory, output.value.dtype.to_real()
        floats = [d for d in (dtype, *memory.dtypes) if d.is_floating_point]
        allowed = tolerance(dtype, floats or [torch.float64], memory.has_atomics)
        return relate(value, output.value, output.start, allowed)


def _layout_of(candidate: Candidate) -> Hashable:
    return tuple(param for param in candidate.params if param[0] not in LAUNCH_OPTIONS)


def _shapes(outputs: list[Output]) -> list[tuple[int, ...]]:
    return [tuple(output.value.shape) for output in outputs]


def _fingerprint(value: Tensor) -> Hashable:
    return value.shape, value.numel() and digest(value.view(-1).view(torch.uint8))
