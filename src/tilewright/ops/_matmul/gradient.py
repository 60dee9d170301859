"""Keeps autograd working: the product is tuned both ways, and the epilogue is PyTorch's."""

from typing import Any

import torch
from torch import Tensor

from tilewright.ops._matmul.request import Multiply, Request
from tilewright.ops._matmul.vendor import add_epilogue


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, multiply: Multiply, dtype: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
        ctx.multiply, ctx.op = multiply, "mm" if a.dim() == 2 else "bmm"
        ctx.save_for_backward(a, b)
        return multiply(ctx.op, None, dtype, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad = grad.to(a.dtype)
        grad_a = ctx.multiply(ctx.op, None, None, grad, b.mT) if ctx.needs_input_grad[2] else None
        grad_b = ctx.multiply(ctx.op, None, None, a.mT, grad) if ctx.needs_input_grad[3] else None
        return None, None, grad_a, grad_b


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
    return add_epilogue(result, request.activation, request.residual)
