"""The verifier decides whether a config's result is right, by a reference or by the others."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.call import Call
from tilewright._autotune.memory import Memory, Output
from tilewright._autotune.options import Options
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
from tilewright._gpu.snapshot import spare_copy

Results = list[tuple[Output, Tensor]]


class Verifier(Witnesses):
    def __init__(
        self, call: Call, options: Options, memory: Memory, launch: Callable[[Candidate], Any]
    ) -> None:
        super().__init__()
        self._call, self._options, self._memory, self._launch = call, options, memory, launch
        self._kept: tuple[Candidate | None, Results] | None = None

    def witness(self, candidate: Candidate) -> None:
        """This notes what the config has just written. Equal bits need no comparing."""
        if self._options.verify is True:
            if not self._digests:
                self._memory.poison_if_unchanged(lambda: self._launch(candidate))
            self._digests[candidate] = self._memory.result_digest(self._options.scratch)

    def add_twin(self, twin: Candidate, original: Candidate) -> None:
        if original in self._digests:
            self._digests[twin] = self._digests[original]

    def verdict(self, leader: Candidate) -> Verdict:
        if callable(self._options.verify):
            return self._by_reference(leader, self._options.verify)
        if not self._options.verify:
            return Verdict()
        return compare_outputs(leader, self._digests, self._layout_of, self._compare)

    def _layout_of(self, candidate: Candidate) -> Hashable:
        """A layout is what the kernel or a hook sees of a config; the rest steers the compiler."""
        told = (*self._call.tuner.arg_names, "pre_hook", "variant")
        return tuple(param for param in candidate.params if param[0] in told)

    def _relation(self, ours: Candidate, theirs: Candidate) -> Relation:
        if self._kept is None or self._kept[0] != ours:
            self._kept = None  # one copy at a time
            self._run(ours)
            self._kept = (ours, self._copies())
        self._run(theirs)
        return overall(self._relate(output, kept) for output, kept in self._kept[1])

    def _by_reference(self, leader: Candidate, reference: Callable[..., Any]) -> Verdict:
        if self._kept is None:
            self._kept = (None, self._expected(leader, reference))
        self._run(leader)
        for output, expected in self._kept[1]:
            if self._relate(output, expected) is not Relation.SAME:
                return Verdict(f"{output.name} differs from the reference")
        return Verdict()

    def _expected(self, leader: Candidate, reference: Callable[..., Any]) -> Results:
        memory, named = self._memory, self._call.named
        memory.reset()
        wanted = inspect.signature(reference).parameters
        with torch.no_grad():
            if len(wanted) == 1 and not wanted.keys() & named and _is_plain(*wanted.values()):
                returned = reference(dict(named))
            elif wanted.keys() <= named.keys():
                returned = reference(**{name: named[name] for name in wanted})
            else:
                kwargs = {n: v for n, v in self._call.kwargs.items() if n in named}
                returned = reference(*self._call.args, **kwargs)
        if returned is None:
            return self._copies()
        outputs = self._outputs()
        if not isinstance(returned, Mapping):
            values = [
                value.clone() for value in ([returned] if torch.is_tensor(returned) else returned)
            ]
            if len(values) != len(outputs):  # without the IR, every argument may be an output
                self._run(leader)
                outputs = [output for output in outputs if not output.region.is_unchanged()]
            if len(values) != len(outputs):
                raise ArgumentError("verify must return a dict from outputs' names to their values")
            return [(o, _like(o, value)) for o, value in zip(outputs, values, strict=True)]
        if unknown := returned.keys() - {output.name for output in outputs}:
            raise ArgumentError(
                f"verify returned {unknown.pop()!r}, which the kernel does not write"
            )
        return [(o, _like(o, returned[o.name].clone())) for o in outputs if o.name in returned]

    def _outputs(self) -> list[Output]:
        return [o for o in self._memory.outputs if o.name not in self._options.scratch]

    def _copies(self) -> Results:
        copies = {id(o.region): o.region for o in self._outputs()}
        contents = {number: spare_copy(region.live) for number, region in copies.items()}
        return [(o, o.region.view(o.tensor, contents[id(o.region)])) for o in self._outputs()]

    def _run(self, candidate: Candidate) -> None:
        self._memory.reset()
        self._launch(candidate)

    def _relate(self, output: Output, kept: Tensor) -> Relation:
        floats = [t.dtype for t in (output.tensor, *self._call.tensors) if t.is_floating_point()]
        dtype = output.tensor.real.dtype if output.tensor.is_complex() else output.tensor.dtype
        allowed = tolerance(dtype, floats or [torch.float64], self._memory.has_atomics)
        live = output.region.view(output.tensor, output.region.live)
        return relate(kept, live, self._memory.start_of(output), allowed)


def _is_plain(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _like(output: Output, value: Tensor) -> Tensor:
    if value.numel() != output.tensor.numel():
        shapes = f"{tuple(value.shape)} for {output.name}, which is {tuple(output.tensor.shape)}"
        raise ArgumentError(f"verify returned a tensor of shape {shapes}")
    return value.reshape(output.tensor.shape).to(output.tensor.dtype)
