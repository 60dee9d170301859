"""The product is tuned in both directions, and the epilogue is then PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright._core import settings
from tilewright.ops._gemm.vendor import apply_epilogue


def differentiable(
    is_linear: bool, dtype: torch.dtype, activation: str | None, *values: Any
) -> Tensor:
    a, b, bias, residual, _, alpha, beta = values
    apply: Any = _Product.apply
    if is_linear:
        result = apply(dtype, a[None].flatten(0, -2), b.T).view(*a.shape[:-1], b.shape[0])
    else:
        result = apply(dtype, a, b)
    if alpha != 1:
        result = result * alpha
    if bias is not None and beta != 0:
        result = result.add(bias, alpha=beta)
    return apply_epilogue(result, activation, residual)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, a: Tensor, b: Tensor) -> Any:
        ctx.product, ctx.settings = ops.mm if a.dim() == 2 else ops.bmm, settings.overrides()
        ctx.save_for_backward(a, b)
        return ctx.product(a, b, out_dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[1:]
        grad = grad.to(a.dtype)
        with settings.overriding(**ctx.settings):
            grad_a = ctx.product(grad, b.mH) if needs_a else None
        with settings.overriding(**ctx.settings | {"row_axis": "k"}):
            grad_b = _right_gradient(ctx.product, a, b, grad) if needs_b else None
        return None, grad_a, grad_b


def _right_gradient(product: Callable[..., Tensor], a: Tensor, b: Tensor, grad: Tensor) -> Tensor:
    """Compute the gradient of `b` in its own layout, which spares autograd a copy."""
    if b.stride(-2) == 1:
        return product(grad.mH, a).mH
    return product(a.mH, grad)
