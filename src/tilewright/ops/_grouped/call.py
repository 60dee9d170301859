"""`GroupedCall` checks a call of `grouped_mm`, states its problem and gives its gradients."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._gpu.program import ELEMENT_NAMES
from tilewright._torch.switches import products_use_tf32
from tilewright._torch.symbolic import varying
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import FLOATS, FP8, Rewriting, Values
from tilewright.ops._framework.dispatch import run
from tilewright.ops._gemm.call import ProductCall
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._grouped import vendor
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.task import GroupedTask

EIGHT_BIT = (*FP8, torch.int8)
SCALES = ("scale_a", "scale_b")


def multiply(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    values = (a, b, None, None, None, offs, scale_a, scale_b)
    return run(GroupedCall, "grouped_mm", (out_dtype,), *values)


class GroupedCall(ProductCall):
    slots = ("a", "b", "bias", "residual", "out", "offs", "scale_a", "scale_b")
    option_names = ("out_dtype",)
    required = ("a", "b", "offs")
    parameters = "Tensor a, Tensor b, Tensor offs, *, Tensor? scale_a=None, "
    parameters += "Tensor? scale_b=None, ScalarType? out_dtype=None"
    cast_by_autocast = ("a", "b")

    @classmethod
    def is_autocast(cls, values: Values) -> bool:
        return super().is_autocast(values) and values[0].dtype not in EIGHT_BIT

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying(".k" if values[1].dim() == 2 else "m.", values[0].shape)

    @property
    def along_k(self) -> bool:
        return self.tensors["b"].dim() == 2

    @property
    def result_shape(self) -> tuple[int, ...]:
        matrix = super().result_shape
        return (self.tensors["offs"].shape[0], *matrix) if self.along_k else matrix

    @property
    def is_eight_bit(self) -> bool:
        return self.values[0].dtype in EIGHT_BIT

    @property
    def has_kernels(self) -> bool:
        return self.is_eight_bit or super().has_kernels

    @property
    def result_dtype(self) -> torch.dtype:
        if not self.is_eight_bit:
            return self.values[0].dtype
        return self.options["out_dtype"] or (torch.int32 if self._is_exact else torch.bfloat16)

    def check_arguments(self) -> None:
        a, b = self.values[:2]
        self.check_rank("a", 2)
        self.check_rank("b", 2, 3)
        if b.dtype is not a.dtype and not (a.dtype in FP8 and b.dtype in FP8):
            self.refuse("b", f"has dtype {b.dtype}, but `a` has {a.dtype}")
        if not self.is_eight_bit and (not a.is_floating_point() or a.element_size() == 1):
            self.refuse("a", f"must have a floating-point dtype or int8, not {a.dtype}")
        if a.shape[1] != b.shape[-2]:
            self.refuse_product()
        self.check_dtype("offs", (torch.int32,))
        self.check_rank("offs", 1)
        if not self.along_k:
            self.check_shape("offs", b.shape[:1])
        if self.is_eight_bit:
            self._check_eight_bit()
        else:
            self._check_unscaled()

    def flops(self) -> int:
        return 2 * self.values[0].numel() * self.result_shape[-1]

    def rewriting(self) -> Rewriting | None:
        """The kernels read the offsets with no stride."""
        if self.tensors["offs"].is_contiguous():
            return None
        at = self.slots.index("offs")
        return lambda *values: (*values[:at], values[at].contiguous(), *values[at + 1 :]), None

    def plain_route(self) -> Route:
        if not self.is_eight_bit:
            return vendor.looped
        return partial(vendor.looped_eight_bit, self.result_dtype, self._by_block)

    def trivial_route(self) -> Route:
        shape, dtype = self.result_shape, self.result_dtype
        return lambda a, *_: a.new_zeros(shape, dtype=dtype)

    def differentiable(self, again: Route) -> Route:
        if self.is_eight_bit:
            return super().differentiable(again)
        return partial(_Product.apply, partial(again, (None,)))

    @property
    def can_be_invariant(self) -> bool:
        return not self.along_k and self.values[0].element_size() > 1

    def task(self, device: Device) -> GroupedTask:
        a, b = map(describe, self.values[:2])
        shape: Any = (1, *self.result_shape)[-3:]
        out = Operand.dense(ELEMENT_NAMES[self.result_dtype], shape)
        tf32 = a.dtype == "fp32" and device.has_tf32 and products_use_tf32()
        problem = Grouped(
            a, b, out, tf32=tf32, along_k=self.along_k, batch_invariant=self.is_batch_invariant
        )
        if self.is_eight_bit:
            scales = vendor.scale_views(self._by_block, b.shape[0], *self.values[-2:])
            scale_a, scale_b = (None if view is None else describe(view) for view in scales)
            problem = replace(problem, scale_a=scale_a, scale_b=scale_b, by_block=self._by_block)
        return GroupedTask(problem, device)

    @property
    def _is_exact(self) -> bool:
        return self.values[0].dtype is torch.int8 and not self.tensors.keys() & set(SCALES)

    @property
    def _by_block(self) -> bool:
        """With one block of K and one of N, it is the same as a scale for each row."""
        blocks = self._block_shapes()
        shapes = {name: self.tensors[name].shape for name in SCALES if name in self.tensors}
        return self.values[0].dtype in FP8 and shapes == blocks and blocks["scale_b"][1:] != (1, 1)

    def _block_shapes(self) -> dict[str, tuple[int, ...]]:
        groups, k, n = self.values[1].shape
        depth, width = cdiv(k, SCALE_BLOCK), cdiv(n, SCALE_BLOCK)
        return {"scale_a": (self.values[0].shape[0], depth), "scale_b": (groups, depth, width)}

    def _check_unscaled(self) -> None:
        for name in SCALES:
            if name in self.tensors:
                self.refuse(name, f"is for fp8 and int8, but `a` has dtype {self.values[0].dtype}")
        if self.options["out_dtype"] not in (None, self.values[0].dtype):
            self.refuse("out_dtype", "may differ from the inputs' only for fp8 and int8")

    def _check_eight_bit(self) -> None:
        self.check_rank("b", 3)
        (groups, _, n), m = self.values[1].shape, self.values[0].shape[0]
        if self.result_dtype not in (*FLOATS, *[torch.int32] * self._is_exact):
            wanted = "fp16, bf16, fp32 or, for int8 with no scales, int32"
            self.refuse("out_dtype", f"must be {wanted}, not {self.result_dtype!r}")
        of_a = [(), (1,), (1, 1), (m,), (m, 1)]
        of_b = [(groups, *shape) for shape in ((), (1,), (1, 1), (n,), (1, n), (n, 1))]
        for name, shapes in zip(SCALES, (of_a, of_b), strict=True):
            self.check_dtype(name, FLOATS)
            if (
                name in self.tensors
                and not self._by_block
                and self.tensors[name].shape not in shapes
            ):
                wanted = f"{list(shapes[0])} or {list(shapes[4])}"
                if self.values[0].dtype in FP8:
                    blocks = (f"`{key}` {list(s)}" for key, s in self._block_shapes().items())
                    wanted += f" or, with both by block, {' and '.join(blocks)}"
                self.refuse(
                    name, f"has shape {list(self.tensors[name].shape)}, but must have {wanted}"
                )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, *values: Any) -> Tensor:
        ctx.settings = settings.overrides()
        ctx.save_for_backward(*(value for value in values if value is not None))
        return route(*values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, offs = ctx.saved_tensors
        _, needs_a, needs_b, *others = ctx.needs_input_grad
        grad = grad if 1 in grad.stride() else grad.contiguous()  # as the gradient of a sum is not
        with settings.overriding(**ctx.settings):
            if b.dim() == 2:
                grad_a = multiply(b, grad.mT, offs).T if needs_a else None
                grad_b = multiply(a.T, grad, offs) if needs_b else None
            else:
                grad_a = multiply(grad, b.mT, offs) if needs_a else None
                grad_b = _weight_gradient(a, b, grad, offs) if needs_b else None
        return None, grad_a, grad_b, *(None for _ in others)


def _weight_gradient(a: Tensor, b: Tensor, grad: Tensor, offs: Tensor) -> Tensor:
    """The gradient has the weights' own layout, which spares autograd a copy."""
    return multiply(grad.T, a, offs).mT if b.stride(1) == 1 else multiply(a.T, grad, offs)
