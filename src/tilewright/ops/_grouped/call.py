"""The checks of `grouped_mm`, the problem that a call stands for, and its gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.switches import products_use_tf32
from tilewright.ops._calls.call import Call
from tilewright.ops._calls.dispatch import run
from tilewright.ops._custom_ops import varying_axes
from tilewright.ops._grouped import vendor
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.task import GroupedTask
from tilewright.ops._matmul.problem import Operand
from tilewright.ops._matmul.tensors import describe
from tilewright.ops._matmul.vendor import Route


def multiply(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    if isinstance(offs, Tensor) and offs.layout is torch.strided:
        offs = offs.contiguous()
    tf32 = getattr(a, "dtype", None) is torch.float32 and products_use_tf32()
    return run(GroupedCall, "grouped_mm", (tf32,), a, b, None, None, None, offs, None, None)


class GroupedCall(Call):
    slots = ("a", "b", "bias", "residual", "out", "offs", "starts", "gather")
    option_names = ("switches",)
    required = ("a", "b", "offs")
    cast_by_autocast = ("a", "b")

    @staticmethod
    def varying_axes(a: Tensor, b: Tensor) -> str:
        return varying_axes(".k" if b.dim() == 2 else "m.", a.shape)

    @property
    def along_k(self) -> bool:
        return self.tensors["b"].dim() == 2

    @property
    def result_shape(self) -> tuple[int, ...]:
        matrix = self.tensors["a"].shape[0], self.tensors["b"].shape[-1]
        return (self.tensors["offs"].shape[0], *matrix) if self.along_k else matrix

    @property
    def has_kernels(self) -> bool:
        return self.result_dtype in DTYPE_NAMES

    def check_arguments(self) -> None:
        a, b = self.values[:2]
        self.check_rank("a", 2)
        self.check_rank("b", 2, 3)
        if b.dtype is not a.dtype:
            self.refuse("b", f"has dtype {b.dtype}, but `a` has {a.dtype}")
        if not a.is_floating_point() or a.element_size() == 1:
            self.refuse("a", f"must have a floating-point dtype of 16 bits or more, not {a.dtype}")
        if a.shape[1] != b.shape[-2]:
            self.refuse_product()
        self.check_dtype("offs", (torch.int32,))
        self.check_rank("offs", 1)
        if not self.along_k:
            self.check_shape("offs", b.shape[:1])

    def flops(self, result: Tensor) -> int:
        return 2 * self.values[0].numel() * result.shape[-1]  # type: ignore[no-any-return]

    def plain_route(self) -> Route:
        return vendor.looped

    def trivial_route(self) -> Route:
        shape = self.result_shape
        return lambda a, *_: a.new_zeros(shape)

    def differentiable(self, again: Route) -> Route:
        return partial(_Product.apply, partial(again, (*self.options.values(),)))

    def task(self, device: Device) -> GroupedTask:
        a, b = map(describe, self.values[:2])
        shape: Any = (1, *self.result_shape)[-3:]
        tf32 = a.dtype == "fp32" and device.has_tf32 and products_use_tf32()
        problem = Grouped(a, b, Operand.dense(a.dtype, shape), tf32=tf32, along_k=self.along_k)
        return GroupedTask(problem, device)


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
    """In the weights' own layout, which spares autograd a copy."""
    return multiply(grad.T, a, offs).mT if b.stride(1) == 1 else multiply(a.T, grad, offs)
