"""`MixedCall` checks a call of `mixed_mm`, and states the problem that it stands for."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import FLOATS, FP8, SIXTEEN_BIT, Result, Values
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.quantised import QuantisedCall, as_row, as_rows
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._mixed.kernels.arguments import SQUARES_RUN
from tilewright.ops._mixed.packing import PACKED, packed_rows
from tilewright.ops._mixed.plan import FUSED_SLOTS, SLOTS
from tilewright.ops._mixed.problem import Mixed
from tilewright.ops._mixed.task import MixedTask
from tilewright.ops._mixed.vendor import Folded, fused, widened


class MixedCall(QuantisedCall):
    slots: ClassVar[tuple[str, ...]] = SLOTS
    option_names: ClassVar[tuple[str, ...]] = ("group_size",)
    parameters = "Tensor a, Tensor b, Tensor? scale=None, *, Tensor? bias=None, "
    parameters += "int? group_size=None, Tensor? zero=None"
    cast_by_autocast: ClassVar[tuple[str, ...]] = ("a",)

    @staticmethod
    def as_matrices(*values: Any) -> Values:
        a, b, bias, zero, out, scale, *folded = values
        if zero is not None and zero.dtype in (torch.uint8, torch.int64):
            zero = zero.int()
        if zero is not None and scale is None:
            scale = torch.ones_like(zero, dtype=torch.float32)
        zero, scale = as_row(zero, b.shape[1]), as_row(scale, b.shape[1])
        return as_rows(a), b, bias, zero, out, scale, *folded

    def check_matrices(self) -> None:
        a, b = self.values[:2]
        self.check_dtype("a", SIXTEEN_BIT)
        if b.dtype not in (torch.int8, *FP8, PACKED):
            wanted = "int8, fp8 or the result of pack_int4"
            self.refuse("b", f"must be {wanted}, but has dtype {b.dtype}")
        k, n = a.shape[1], b.shape[1]
        if b.dtype is PACKED and b.shape[0] != packed_rows(k):
            wanted = f"`a` of shape {list(a.shape)} needs {packed_rows(k)}"
            self.refuse("b", f"has {len(b)} rows of packed weights, but {wanted}")
        if b.dtype is not PACKED and b.shape[0] != k:
            self.refuse_product()
        for name in ("scale", "bias"):
            self.check_dtype(name, FLOATS)
        self.check_shape("bias", (n,), (1, n))
        if self.options["group_size"] is not None:
            self._check_groups(k, n)
        elif "scale" in self.tensors:
            self._check_scale(k, n)
        if "zero" in self.tensors:
            self.check_dtype("zero", (*FLOATS, torch.int8, torch.int16, torch.int32))
            self.check_shape("zero", tuple(self.tensors["scale"].shape))

    def route_for_matrices(self) -> Route:
        return partial(widened, self.options["group_size"])

    def task(self, device: Device) -> MixedTask:
        operands = {name: describe(torch.atleast_2d(t)) for name, t in self.tensors.items()}
        out = Operand.dense(operands["a"].dtype, (1, *self.result_shape))
        # Groups that divide K make the same problem, whether they are stated or inferred.
        k, group = operands["a"].shape[2], self.options["group_size"]
        options = self.options | {
            "group_size": group if group and group < k and k % group else None
        }
        return MixedTask(Mixed(out=out, **options, **operands), device)  # type: ignore[arg-type]

    def _check_groups(self, k: int, n: int) -> None:
        group, scale = self.options["group_size"], self.tensors.get("scale")
        if type(group) is not int or not 0 < group < 2**31:
            self.refuse("group_size", f"must be a positive integer, not {group!r}")
        if scale is None:
            self.refuse("group_size", "is given, but there is no `scale`")
        rows = (k + group - 1) // group
        if scale.shape != (rows, n) and not (rows == 1 and scale.shape == (n,)):
            wanted = f"groups of {group} in a K of {k} need [{rows}, {n}]"
            self.refuse("scale", f"has shape {list(scale.shape)}, but {wanted}")

    def _check_scale(self, k: int, n: int) -> None:
        shape = self.tensors["scale"].shape
        is_grouped = len(shape) == 2 and shape[1] == n and (k % shape[0] if shape[0] else k) == 0
        if not is_grouped and shape not in ((), (1,), (1, 1), (n,)):
            wanted = f"one element, or shape [{n}] or [{k} // group, {n}]"
            advice = "; if the last group is short, give `group_size`" * (len(shape) == 2)
            self.refuse("scale", f"has shape {list(shape)}, but must have {wanted}{advice}")
        # A trace's sizes may be symbols, and every call that it makes comes here too.
        if is_grouped and type(k) is type(shape[0]) is int and shape[0] > 1:
            group = k // shape[0]
            if group & (group - 1):
                doubt = (
                    f"groups of {group} in a K of {k}, or larger ones of which the last is short"
                )
                self.refuse("scale", f"has {shape[0]} rows, for {doubt}: give `group_size`")


class FusedMixedCall(MixedCall):
    """Only the backend makes these, from calls of `mixed_mm` on matrices that need no restating."""

    slots, cast_by_autocast = FUSED_SLOTS, ()
    scalars: ClassVar[Mapping[str, float]] = {"eps": 0.0}
    option_names = ("group_size", *Folded._fields)
    parameters = MixedCall.parameters + ", Tensor? residual=None, Tensor? squares=None, "
    parameters += "Tensor? next_norm=None, bool is_gated=False, str? activation=None, "
    parameters += "bool norm_adds_one=False, float eps=0.0"
    returns_list = True

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("out", "weighted", "next_squares") if "next_norm" in self.tensors else ("out",)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.values[0].shape[0], self.values[1].shape[1] // (1 + self.options["is_gated"])

    @property
    def results(self) -> list[Result]:
        (m, n), (out,) = self.result_shape, super().results
        return [out, out, Result((m, cdiv(n, SQUARES_RUN)), torch.float32)][: len(self.outputs)]

    def flops(self) -> int:
        return super().flops() * (1 + self.options["is_gated"])

    def check_arguments(self) -> None:
        if self._restated():
            self.refuse("a", "must be a matrix, with scales and zero points as kernels read them")
        super().check_arguments()
        (m, n), k = self.result_shape, self.values[0].shape[1]
        self.check_shape("residual", (m, n))
        self.check_shape("squares", (m, cdiv(k, SQUARES_RUN)))
        self.check_shape("next_norm", (n,))

    def route_for_matrices(self) -> Route:
        group, *folded = self.options.values()
        return partial(fused, group, Folded(*folded))
