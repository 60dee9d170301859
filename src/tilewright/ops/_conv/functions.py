"""The public functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._torch.switches import convolutions_use_tf32, is_cudnn_deterministic
from tilewright.ops._calls.custom_ops import define
from tilewright.ops._calls.dispatch import run
from tilewright.ops._conv.call import ConvCall
from tilewright.ops._conv.layout import best_layout

CALLS = {"conv2d": ConvCall, "conv_transpose2d": ConvCall}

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
    """`activation(torch.nn.functional.conv2d(x, weight, bias, ...)) + residual`

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu"; or "add_relu", which is a ReLU
    after the residual has been added.
    """
    options = _options(x, stride, padding, dilation, groups, None, activation)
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
    """As PyTorch's, by cuDNN in whichever layout is faster."""
    options = _options(x, stride, padding, dilation, groups, output_padding, None)
    return run(ConvCall, "conv_transpose2d", options, x, weight, bias, None, None)


def best_conv_layout(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> torch.memory_format:
    """The format in which `conv2d` is faster, if the input and the weights are already in it.

    Both are tuned, and the results are stored.
    """
    options = _options(x, stride, padding, dilation, groups, None, None)
    return best_layout(ConvCall("best_conv_layout", options, (x, weight, bias, None, None)))


def _options(x: Any, *options: Any) -> tuple[Any, ...]:
    tf32 = getattr(x, "dtype", None) is torch.float32 and convolutions_use_tf32()
    if list in map(type, options):
        options = tuple([tuple(option) if type(option) is list else option for option in options])
    return *options, (tf32, is_cudnn_deterministic())


def _conv2d_operator(*args: Any, same: bool = False, **kwargs: Any) -> Tensor:
    if not same:
        return conv2d(*args, **kwargs)
    names = ("x", "weight", "bias", "stride", "padding", "dilation", "groups")
    kwargs |= dict(zip(names, args, strict=False)) | {"padding": "same"}
    return conv2d(**kwargs)


_LEADING = "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0"
define(
    ConvCall,
    "conv2d",
    _conv2d_operator,
    f"{_LEADING}, int[2] dilation=1, int groups=1, *, str? activation=None, "
    "Tensor? residual=None, bool same=False",
)
define(
    ConvCall,
    "conv_transpose2d",
    conv_transpose2d,
    f"{_LEADING}, int[2] output_padding=0, int groups=1, int[2] dilation=1, *",
)
