"""These are the public convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops._conv.call import ConvCall, TransposedConvCall
from tilewright.ops._conv.layout import best_layout
from tilewright.ops._framework.dispatch import define, run

Sizes = int | Sequence[int]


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
    options = _options(activation, stride, padding, dilation, groups, None)
    return run(ConvCall, "conv2d", options, x, weight, bias, residual, None)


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
    """This is PyTorch's function, run by cuDNN in whichever layout is faster."""
    options = _options(None, stride, padding, dilation, groups, output_padding)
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
    options = _options(None, stride, padding, dilation, groups, None)
    return best_layout(ConvCall("best_conv_layout", options, (x, weight, bias, None, None)))


def _options(*options: Any) -> tuple[Any, ...]:
    if list in map(type, options):
        return tuple([tuple(option) if type(option) is list else option for option in options])
    return options


def _conv2d_operator(*args: Any, same: bool = False, **kwargs: Any) -> Tensor:
    if not same:
        return conv2d(*args, **kwargs)
    names = ("x", "weight", "bias", "stride", "padding", "dilation", "groups")
    kwargs |= dict(zip(names, args, strict=False)) | {"padding": "same"}
    return conv2d(**kwargs)


define(ConvCall, _conv2d_operator, "conv2d")
define(TransposedConvCall, conv_transpose2d)
