"""The gradients are ours where they are a convolution or a product, and else cuDNN's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright._core import settings
from tilewright.ops._conv.vendor import Knobs
from tilewright.ops._gemm.vendor import apply_epilogue


def differentiable(
    convolve: Callable[..., Tensor],
    knobs: Knobs,
    layout: torch.memory_format,
    activation: str | None,
    *values: Any,
) -> Tensor:
    """`convolve` adds the bias. The rest of the epilogue is PyTorch's, as it needs its input."""
    x, weight, bias, residual, _ = values
    apply: Callable[..., Tensor] = _Convolution.apply
    sums = apply(convolve, knobs, layout, x if x.dim() == 4 else x[None], weight, bias)
    return apply_epilogue(sums if x.dim() == 4 else sums[0], activation, residual)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, convolve: Any, knobs: Knobs, layout: Any, *tensors: Tensor) -> Any:
        ctx.knobs, ctx.layout, ctx.settings = knobs, layout, settings.overrides()
        ctx.save_for_backward(*tensors[:2])
        return convolve(*tensors, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[3:]
        grad = grad.contiguous(memory_format=ctx.layout)
        arguments = (grad, x, weight, ctx.knobs, ctx.layout)
        with settings.overriding(**ctx.settings):
            grad_x = _input_gradient(*arguments) if needs_x else None
            grad_weight = _weight_gradient(*arguments) if needs_weight else None
        return None, None, None, grad_x, grad_weight, grad.sum((0, 2, 3)) if needs_bias else None


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, knobs: Knobs, layout: Any) -> Tensor:
    stride, padding, dilation, groups, extra = knobs
    axes = zip(weight.shape[2:], dilation, padding, strict=True)
    margins = [(taps - 1) * step - padded for taps, step, padded in axes]
    has_kernel = groups == 1 or weight.shape[:2] == (groups, 1)
    if stride != (1, 1) or extra is not None or min(margins) < 0 or not has_kernel:
        return _by_cudnn(0, grad, x, weight, knobs)
    mirrored = weight.transpose(0, 1) if groups == 1 else weight
    if weight.shape[2:] != (1, 1):
        mirrored = mirrored.flip(2, 3).contiguous(memory_format=layout)
    return ops.conv2d(grad, mirrored, None, 1, margins, dilation, groups)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, knobs: Knobs, layout: Any) -> Tensor:
    is_pointwise = weight.shape[2:] == (1, 1) and knobs == ((1, 1), (0, 0), knobs.dilation, 1, None)
    if not is_pointwise or layout is not torch.channels_last:
        return _by_cudnn(1, grad, x, weight, knobs)
    grad, x = (images.permute(0, 2, 3, 1).flatten(0, 2) for images in (grad, x))
    return ops.mm(grad.T, x)[:, :, None, None]


def _by_cudnn(wanted: int, grad: Tensor, x: Tensor, weight: Tensor, knobs: Knobs) -> Tensor:
    *steps, groups, extra = knobs
    mask = [index == wanted for index in range(3)]
    gradients: list[Tensor] = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *steps, extra is not None, extra or (0, 0), groups, mask
    )
    return gradients[wanted]
