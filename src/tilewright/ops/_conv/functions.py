"""These are the public convolutions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.ops._conv.call import (
    AnyConvCall,
    Conv1dCall,
    Conv3dCall,
    ConvCall,
    TransposedConvCall,
)
from tilewright.ops._conv.layout import best_layout
from tilewright.ops._conv.weight_gradient.call import WeightCall
from tilewright.ops._framework.dispatch import define, run

Sizes = int | Sequence[int]

# The private operators.
CONVOLUTION, WEIGHT_GRADIENT = "_convolution", "_conv_weight_gradient"


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute what `conv2d` does, in one dimension. The result is contiguous, as PyTorch's is."""
    options = _options(activation, stride, padding, dilation, groups, None, None)
    return run(Conv1dCall, "conv1d", options, x, weight, bias, residual, None)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """This computes `activation(torch.nn.functional.conv2d(x, weight, bias, ...)) + residual`.

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu"; or "add_relu", which is a ReLU
    after the residual has been added.
    """
    options = _options(activation, stride, padding, dilation, groups, None, None)
    return run(ConvCall, "conv2d", options, x, weight, bias, residual, None)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute what `conv2d` does, in three dimensions."""
    options = _options(activation, stride, padding, dilation, groups, None, None)
    return run(Conv3dCall, "conv3d", options, x, weight, bias, residual, None)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Compute `torch.nn.functional.conv_transpose2d`, which is a convolution's input's gradient."""
    options = _options(None, stride, padding, dilation, groups, output_padding, None)
    return run(TransposedConvCall, "conv_transpose2d", options, x, weight, bias, None, None)


def best_conv_layout(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> torch.memory_format:
    """`conv2d` is faster in this format, if the input and the weights are already in it.

    Both are tuned, and the results are stored.
    """
    options = _options(None, stride, padding, dilation, groups, None, None)
    return best_layout(ConvCall("best_conv_layout", options, (x, weight, bias, None, None)))


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    output_padding: Sequence[int] | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """Compute a convolution of any form, which is transposed if it has an `output_padding`.

    Without `channels_last`, the result has the layout that PyTorch's would.
    """
    options = _options(activation, stride, padding, dilation, groups, output_padding, channels_last)
    return run(AnyConvCall, CONVOLUTION, options, x, weight, bias, residual, None)


def weight_gradient(
    x: Tensor,
    grad: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *,
    channels_last: bool,
) -> Tensor:
    """Compute the gradient of a convolution's weights, from its input and its result's gradient."""
    options = _options(kernel_size, stride, padding, dilation, groups, channels_last)
    return run(WeightCall, WEIGHT_GRADIENT, options, x, grad, None, None, None)


def _options(*options: Any) -> tuple[Any, ...]:
    if list in map(type, options):
        return tuple([tuple(option) if type(option) is list else option for option in options])
    return options


def _as_operator(
    function: Callable[..., Tensor], *args: Any, same: bool = False, **kwargs: Any
) -> Tensor:
    if not same:
        return function(*args, **kwargs)
    names = ("x", "weight", "bias", "stride", "padding", "dilation", "groups")
    return function(**kwargs | dict(zip(names, args, strict=False)) | {"padding": "same"})


define(Conv1dCall, partial(_as_operator, conv1d), "conv1d")
define(ConvCall, partial(_as_operator, conv2d), "conv2d")
define(Conv3dCall, partial(_as_operator, conv3d), "conv3d")
define(TransposedConvCall, conv_transpose2d)
define(AnyConvCall, partial(_as_operator, convolution), CONVOLUTION)
define(WeightCall, weight_gradient, WEIGHT_GRADIENT)
