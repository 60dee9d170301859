"""`MixedCall` checks a call of `mixed_mm`, and states the problem that it stands for."""

from functools import partial
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import FLOATS, FP8, SIXTEEN_BIT, Values
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.quantised import QuantisedCall, as_row, as_rows
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._mixed.packing import PACKED, packed_rows
from tilewright.ops._mixed.problem import Mixed
from tilewright.ops._mixed.task import MixedTask
from tilewright.ops._mixed.vendor import widened


class MixedCall(QuantisedCall):
    slots = ("a", "b", "bias", "zero", "out", "scale")
    option_names = ("group_size",)
    parameters = "Tensor a, Tensor b, Tensor? scale=None, *, Tensor? bias=None, "
    parameters += "int? group_size=None, Tensor? zero=None"
    cast_by_autocast = ("a",)

    @staticmethod
    def as_matrices(*values: Any) -> Values:
        a, b, bias, zero, out, scale = values
        if zero is not None and zero.dtype in (torch.uint8, torch.int64):
            zero = zero.int()
        if zero is not None and scale is None:
            scale = torch.ones_like(zero, dtype=torch.float32)
        return as_rows(a), b, bias, as_row(zero, b.shape[1]), out, as_row(scale, b.shape[1])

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
        short = group if group and group < k and k % group else None
        return MixedTask(Mixed(out=out, group_size=short, **operands), device)  # type: ignore[arg-type]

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
