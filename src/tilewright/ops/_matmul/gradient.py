"""Keeps autograd working: the product is tuned both ways, and the epilogue is PyTorch's."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.errors import NotTunedError
from tilewright.ops._matmul.request import Multiply, Request
from tilewright.ops._matmul.vendor import apply_epilogue


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, multiply: Multiply, dtype: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
        op = "mm" if a.dim() == 2 else "bmm"
        ctx.product, ctx.settings = partial(multiply, op, None, None), settings.overrides()
        ctx.save_for_backward(a, b)
        return multiply(op, None, dtype, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        grad = grad.to(a.dtype)
        with settings.overriding(**ctx.settings):
            grad_a = ctx.product(grad, b.mH) if needs_a else None
            grad_b = _right_gradient(ctx.product, a, b, grad) if needs_b else None
        return None, None, grad_a, grad_b


def _right_gradient(product: Multiply, a: Tensor, b: Tensor, grad: Tensor) -> Tensor:
    """In a weight's own layout, which spares autograd a copy; unless only the other is tuned."""
    if b.stride(-2) == 1:
        with suppress(NotTunedError):
            return product(grad.mH, a).mH
    return product(a.mH, grad)


def differentiable(multiply: Multiply, request: Request) -> Tensor:
    a, b = request.a, request.b
    if request.op == "linear":
        a, b = a[None].flatten(0, -2), b.T
    apply: Multiply = _Product.apply
    product = apply(multiply, request.result_dtype, a, b)
    result = product.view(request.result_shape)
    if request.alpha != 1:
        result = result * request.alpha
    if request.bias is not None and request.beta != 0:
        result = result.add(request.bias, alpha=request.beta)
    return apply_epilogue(result, request.activation, request.residual)
