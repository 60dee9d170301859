"""Gradients for an op that has no backward kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.ops._matmul.vendor import Route


def differentiated_as(plain: Route, fast: Route) -> Route:
    """Runs `fast`. Only a backward pass pays for `plain`, which must compute the same."""
    return partial(_Recomputed.apply, plain, fast)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Route, fast: Route, *values: Tensor | None) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*values)
        return fast(*values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True))
        values = [value.detach().requires_grad_() if wanted else value for value, wanted in pairs]
        leaves = [value for value, (_, wanted) in zip(values, pairs, strict=True) if wanted]
        with torch.enable_grad():
            grads = iter(torch.autograd.grad(ctx.plain(*values), leaves, grad))
        return None, None, *(next(grads) if wanted else None for _, wanted in pairs)
