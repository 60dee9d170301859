"""`GroupedCall` checks a call of `grouped_mm`, states its problem and gives its gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._torch.switches import products_use_tf32
from tilewright._torch.symbolic import varying
from tilewright._tuner.task import Route
from tilewright.ops._framework.call import Values
from tilewright.ops._framework.dispatch import run
from tilewright.ops._gemm.call import ProductCall
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._grouped import vendor
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.task import GroupedTask


def multiply(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    if isinstance(offs, Tensor) and offs.layout is torch.strided:
        offs = offs.contiguous()
    return run(GroupedCall, "grouped_mm", (), a, b, None, None, None, offs, None, None)


class GroupedCall(ProductCall):
    slots = ("a", "b", "bias", "residual", "out", "offs", "starts", "gather")
    required = ("a", "b", "offs")
    parameters = "Tensor a, Tensor b, Tensor offs, *"
    cast_by_autocast = ("a", "b")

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

    def flops(self) -> int:
        return 2 * self.values[0].numel() * self.result_shape[-1]

    def plain_route(self) -> Route:
        return vendor.looped

    def trivial_route(self) -> Route:
        shape = self.result_shape
        return lambda a, *_: a.new_zeros(shape)

    def differentiable(self, again: Route) -> Route:
        return partial(_Product.apply, partial(again, ()))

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
    """The gradient has the weights' own layout, which spares autograd a copy."""
    return multiply(grad.T, a, offs).mT if b.stride(1) == 1 else multiply(a.T, grad, offs)
