"""An op with no backward kernels gets its gradients from its plain PyTorch form."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright._tuner.task import Route


def differentiated_as(plain: Route, fast: Route) -> Route:
    """The route runs `fast`. Only a backward pass pays for `plain`, which must compute the same."""
    return partial(_Recomputed.apply, plain, fast)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Route, fast: Route, *values: Any) -> Any:
        tensors = [value for value in values if value is None or isinstance(value, Tensor)]
        ctx.plain, ctx.scalars = plain, values[len(tensors) :]
        ctx.save_for_backward(*tensors)
        return fast(*values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = list(zip((*ctx.saved_tensors, *ctx.scalars), ctx.needs_input_grad[2:], strict=True))
        values = [value.detach().requires_grad_() if wanted else value for value, wanted in pairs]
        leaves = [value for value, (_, wanted) in zip(values, pairs, strict=True) if wanted]
        with torch.enable_grad():
            results = ctx.plain(*values)
            seeded = zip(results if grads[1:] else [results], grads, strict=True)
            results, seeds = zip(*(pair for pair in seeded if pair[0].requires_grad), strict=True)
            found = iter(torch.autograd.grad(results, leaves, seeds))
        return None, None, *(next(found) if wanted else None for _, wanted in pairs)
