"""The checks of `mixed_mm`, and the problem that a call stands for."""

import torch

from tilewright._core.device import Device
from tilewright.ops._calls.call import FLOATS, SIXTEEN_BIT, Call
from tilewright.ops._matmul.problem import Operand
from tilewright.ops._matmul.tensors import describe
from tilewright.ops._matmul.vendor import Route
from tilewright.ops._mixed.packing import PACKED, packed_rows
from tilewright.ops._mixed.problem import Mixed
from tilewright.ops._mixed.task import MixedTask
from tilewright.ops._mixed.vendor import widened


class MixedCall(Call):
    slots = ("a", "b", "bias", "residual", "out", "scale")
    cast_by_autocast = ("a",)

    @property
    def result_shape(self) -> tuple[int, int]:
        return self.tensors["a"].shape[0], self.tensors["b"].shape[1]

    def check_arguments(self) -> None:
        a, b = self.values[:2]
        self.check_dtype("a", SIXTEEN_BIT)
        if b.dtype not in (torch.int8, PACKED):
            self.refuse("b", f"must be int8, or the result of pack_int4, but has dtype {b.dtype}")
        for name in ("a", "b"):
            self.check_rank(name, 2)
        k, n = a.shape[1], b.shape[1]
        if b.dtype is PACKED and b.shape[0] != packed_rows(k):
            wanted = f"`a` of shape {list(a.shape)} needs {packed_rows(k)}"
            self.refuse("b", f"has {len(b)} rows of packed weights, but {wanted}")
        if b.dtype is not PACKED and b.shape[0] != k:
            self.refuse_product()
        for name in ("scale", "bias"):
            self.check_dtype(name, FLOATS)
        self.check_shape("bias", (n,), (1, n))
        if "scale" in self.tensors:
            shape = self.tensors["scale"].shape
            is_grouped = (
                len(shape) == 2 and shape[1] == n and (k % shape[0] if shape[0] else k) == 0
            )
            if not is_grouped and shape not in ((), (1,), (1, 1), (n,)):
                wanted = f"one element, or shape [{n}] or [{k} // group, {n}]"
                self.refuse("scale", f"has shape {list(shape)}, but must have {wanted}")

    def plain_route(self) -> Route:
        return widened

    def task(self, device: Device) -> MixedTask:
        operands = {name: describe(torch.atleast_2d(t)) for name, t in self.tensors.items()}
        out = Operand.dense(operands["a"].dtype, (1, *self.result_shape))
        return MixedTask(Mixed(out=out, **operands), device)  # type: ignore[arg-type]
