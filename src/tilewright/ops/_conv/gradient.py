"""A convolution's backward pass is a transposed convolution and the weights' gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright.ops._conv.tensors import is_channels_last, laid_out
from tilewright.ops._conv.vendor import Knobs
from tilewright.ops._gemm.vendor import apply_epilogue


def differentiable(
    convolve: Callable[..., Tensor],
    knobs: Knobs,
    channels_last: bool,
    activation: str | None,
    *values: Any,
) -> Tensor:
    """`convolve` adds the bias. The rest of the epilogue is PyTorch's, as it needs its input."""
    x, weight, bias, residual, _ = values
    apply: Callable[..., Tensor] = _Convolution.apply
    is_batched = x.dim() == weight.dim()
    sums = apply(convolve, knobs, channels_last, x if is_batched else x[None], weight, bias)
    return apply_epilogue(sums if is_batched else sums[0], activation, residual)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, convolve: Any, knobs: Knobs, channels_last: bool, *tensors: Tensor
    ) -> Any:
        ctx.knobs, ctx.channels_last, ctx.settings = knobs, channels_last, settings.overrides()
        ctx.save_for_backward(*tensors[:2])
        return convolve(*tensors, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from tilewright.ops._conv.functions import convolution, weight_gradient  # which call this

        (x, weight), knobs = ctx.saved_tensors, ctx.knobs
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[3:]
        grad, taps = laid_out(grad, ctx.channels_last), tuple(weight.shape[2:])
        grad_x = grad_weight = None
        with settings.overriding(**ctx.settings):
            if needs_x:
                back = knobs.for_input_gradient(x.shape[2:], taps)
                grad_x = convolution(grad, weight, **back._asdict())
            if needs_weight:
                read, made = (x, grad) if knobs.output_padding is None else (grad, x)
                layout = is_channels_last(weight)
                grad_weight = weight_gradient(read, made, taps, *knobs[:4], channels_last=layout)
        grad_bias = grad.sum((0, *range(2, grad.dim()))) if needs_bias else None
        return None, None, None, grad_x, grad_weight, grad_bias
