"""These check the fused products' calls, and state the problems that they stand for."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.symbolic import varying
from tilewright._tuner.task import Route, Task
from tilewright.ops._framework.call import Call, Result, Rewriting, Values
from tilewright.ops._framework.operators import operator_for
from tilewright.ops._fused import vendor
from tilewright.ops._fused.fusions import (
    FUSIONS,
    GATE,
    GATE_WITH_SLOPES,
    Fusion,
    Options,
    places_of,
)
from tilewright.ops._fused.gradient import differentiable
from tilewright.ops._fused.plan import EPS
from tilewright.ops._fused.problem import HEAD_NORMS, INPUTS, WEIGHTS, Fused
from tilewright.ops._fused.task import FusedTask
from tilewright.ops._gemm.activation import activation_named, early_activations
from tilewright.ops._gemm.tensors import describe

OUTS = ("out0", "out1", "out2")


class FusedCall(Call):
    """Only the backend and our own backward pass make these, so `check_arguments` is brief."""

    slots: ClassVar[tuple[str, ...]] = ("x", *INPUTS[1:], *OUTS)
    required: ClassVar[tuple[str, ...]] = slots[:2]
    scalars: ClassVar[Mapping[str, float]] = {"eps": 0.0}
    option_names: ClassVar[tuple[str, ...]] = ("kind", *Options._fields)
    parameters = "Tensor x, Tensor b0, " + "".join(f"Tensor? {name}=None, " for name in INPUTS[2:])
    parameters += "*, str kind, str? activation=None, int? gate_half=None, "
    parameters += "bool norm_adds_one=False, float? cap=None, int unrotated=0, "
    parameters += "bool interleaved=False, float eps=0.0"
    returns_list = True

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Any:
        named = dict(zip(cls.option_names, options, strict=True)) | cls.traced(values)
        results = operator_for(op)(*values[: len(INPUTS)], **named, eps=values[EPS])
        return results[0] if len(results) == 1 else tuple(results)

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying("m" * values[0].dim(), values[0].shape[:-1])[:1]

    @property
    def fusion(self) -> Fusion:
        return FUSIONS[self.options["kind"]]

    @property
    def variant(self) -> Options:
        given = {name: self.options.get(name) for name in Options._fields}
        return Options(**{name: value for name, value in given.items() if value is not None})

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self.values[1:4] if weight is not None]

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return OUTS[: len(self.results)]

    @property
    def results(self) -> list[Result]:
        x, weights = self.values[0], self.weights
        widths: dict[int, Any] = {}
        for index, _ in places_of(self.fusion, len(weights), self.variant.gate_half):
            widths[index] = widths.get(index, 0) + weights[index % len(weights)].shape[0]
        statistics = [Result((*x.shape[:-1], 1), torch.float32)] * 2 * self.fusion.has_statistics
        return [Result((*x.shape[:-1], n), x.dtype) for n in widths.values()] + statistics

    @property
    def is_trivial(self) -> bool:
        return not all(tensor.numel() for tensor in (self.values[0], *self.weights))

    @property
    def has_kernels(self) -> bool:
        return all(tensor.dtype in DTYPE_NAMES for tensor in self.tensors.values())

    @property
    def can_be_invariant(self) -> bool:
        """A norm or a row's statistics are summed in an order that follows the tile."""
        return not ("norm" in self.tensors or self.fusion.rotates or self.fusion.has_statistics)

    def flops(self) -> int:
        return 2 * prod(self.values[0].shape) * sum(weight.shape[0] for weight in self.weights)

    def check_arguments(self) -> None:
        x, first = self.values[0], self.slots[0]
        if (name := self.options["activation"]) not in (None, *(known := early_activations())):
            self.refuse("activation", f"must be None or in {known}, not {name!r}")
        if not (x.is_floating_point() or x.is_complex()):
            self.refuse(first, f"must hold floating-point numbers, not {x.dtype}")
        if x.dim() < 1:
            self.refuse(first, "must have at least 1 dimension, but has shape []")
        for name, tensor in self.tensors.items():
            if tensor.dtype != x.dtype and "norm" not in name:
                self.refuse(name, f"has dtype {tensor.dtype}, but `{first}` has {x.dtype}")
        for name, bias in zip(self.slots[1:4], self.slots[4:7], strict=True):
            if (weight := self.tensors.get(name)) is not None:
                self.check_rank(name, 2)
                if weight.shape[1] != x.shape[-1]:
                    other = f"`{first}` of shape {list(x.shape)}"
                    self.refuse(name, f"of shape {list(weight.shape)} cannot multiply {other}")
                self.check_shape(bias, weight.shape[:1])
        if self.fusion.is_paired:
            self.check_shape(self.slots[2], self.values[1].shape)
        self.check_shape("norm", x.shape[-1:])
        for name in ("gate", "up"):
            self.check_shape(name, (*x.shape[:-1], self.values[1].shape[0]))
        if self.fusion.rotates:
            self._check_heads(self.tensors["cos"].shape[-1])

    def _check_heads(self, rotated: int) -> None:
        size = rotated + self.variant.unrotated
        if rotated % 2 or any(weight.shape[0] % size for weight in self.weights[: len(HEAD_NORMS)]):
            self.refuse("cos", f"has {rotated} columns, which are not those of a head")
        for name in ("cos", "sin"):
            self.check_shape(name, (*self.values[0].shape[:-1], rotated))
        for name in HEAD_NORMS:
            self.check_shape(name, (size,))

    def plain_route(self) -> Route:
        return partial(vendor.plain, self.fusion, self.variant)

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        if candidate == vendor.EAGER:
            return self.plain_route()
        return vendor.unfused(task.as_given, task.device, self.values[0].device)

    def rewriting(self) -> Rewriting | None:
        """Leading dimensions that no single stride describes are flattened by a copy."""
        if self.is_trivial or self.needs_gradient:
            return None
        with suppress(RuntimeError):
            self._views()
            return None
        return lambda x, *others: (x.contiguous(), *others), None

    def task(self, device: Device) -> FusedTask:
        operands: dict[str, Any] = {name: describe(view) for name, view in self._views().items()}
        problem = Fused(
            self.fusion.name,
            **operands,
            **self.variant._asdict(),
            tf32=operands["a"].dtype == "fp32" and device.has_tf32 and self.uses_tf32(),
            batch_invariant=self.is_batch_invariant,
        )
        return FusedTask(problem, device)

    def _views(self) -> dict[str, Tensor]:
        named = {n: t.detach() for n, t in zip(INPUTS, self.values, strict=False) if t is not None}
        return {n: t.T if n in WEIGHTS else t.view(-1, t.shape[-1]) for n, t in named.items()}


class GatedLinearCall(FusedCall):
    slots = ("x", "gate_weight", "up_weight", "", "gate_bias", "up_bias", *FusedCall.slots[6:])
    required, cast_by_autocast = slots[:3], (*slots[:3], *slots[4:6])
    option_names = ("activation",)
    parameters = "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias=None, "
    parameters += "Tensor? up_bias=None, *, str? activation='silu'"
    returns_list, outputs = False, OUTS[:1]

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Any:
        tensors = (*values[:3], *values[4:6])
        return operator_for(op)(*tensors, activation=options[0], **cls.traced(values))

    @property
    def fusion(self) -> Fusion:
        return GATE

    @property
    def in_forward(self) -> Call:
        if not self._has_slope:
            return self
        values = (value.detach() if isinstance(value, Tensor) else value for value in self.values)
        options = (GATE_WITH_SLOPES.name, *self.variant)
        return FusedCall("_fused", options, [*values])

    def differentiable(self, again: Route) -> Route:
        if not self._has_slope:
            return super().differentiable(again)
        return partial(differentiable, self.options["activation"])

    @property
    def _has_slope(self) -> bool:
        found = activation_named(self.options["activation"])
        return not self.values[0].is_complex() and (found is None or found.slope is not None)
