"""A convolution's input and weights may be copied for wide loads, which changes its problem."""

from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from tilewright._core.columns import cdiv
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv.problem import Conv, Images


class Packing(NamedTuple):
    """The copies are channels-last, and None where an operand is read where it lies."""

    x: Images | None
    weight: Images | None  # of the filters
    margin: int  # columns of zeros before the first of `x`
    conv: Conv  # over the copies


@lru_cache(maxsize=64)
def packing(conv: Conv) -> Packing:
    vector = VECTOR_BYTES // conv.x.item_bytes
    if conv.folds:
        return _folded(conv, vector)
    channels = cdiv(conv.channels, vector) * vector
    is_whole = conv.group_channels % vector == 0
    if conv.groups > 1 and not is_whole:  # no copy would align each group
        return Packing(None, None, 0, conv)
    x = None if is_whole and conv.x.is_aligned else dense_copy(conv.x, channels)
    packed = replace(conv, x=x or conv.x)
    if is_whole and (_is_readable(conv.filters) or lies_along_filters(conv)):
        return Packing(x, None, 0, packed)
    weight = dense_copy(conv.filters, conv.filters.shape[1] + channels - conv.channels)
    packed = replace(packed, weight=weight.transposed if conv.is_transposed else weight)
    return Packing(x, weight, 0, packed)


def lies_along_filters(conv: Conv) -> bool:
    """Whether the weights are read with the filters innermost, which wgmma allows for 16 bits."""
    is_whole = conv.group_filters * conv.x.item_bytes % VECTOR_BYTES == 0
    return conv.is_transposed and conv.x.item_bytes == 2 and is_whole and _is_readable(conv.weight)


def _is_readable(weights: Images) -> bool:
    return weights.is_aligned and weights.by_pixel is not None


def _folded(conv: Conv, vector: int) -> Packing:
    """Channels are padded only until each window starts on a 16-byte boundary.

    The windows overlap in the copy, which is therefore hardly larger than the input.
    """
    stride, taps, outputs = conv.stride[-1], conv.weight.shape[-1], conv.out.shape[-1]
    unit = vector // gcd(vector, stride)
    channels = cdiv(conv.channels, unit) * unit
    per_vector = vector // gcd(vector, channels)  # pixels, of which a line has a whole number
    widths = (
        cdiv(width, per_vector) * per_vector for width in ((outputs - 1) * stride + taps, taps)
    )
    x, weight = map(dense_copy, (conv.x, conv.weight), (channels, channels), widths)

    def as_windows(copy: Images, count: int, width: int) -> Images:
        (n, _, *sides, _), (between, _, *steps, _) = copy.shape, copy.strides
        shape = (n, width * channels, *sides, count)
        return Images.of(copy.dtype, shape, (between, 1, *steps, stride * channels))

    folded = replace(
        conv,
        x=as_windows(x, outputs, taps),
        weight=as_windows(weight, 1, weight.shape[-1]),  # its zeros are quicker read than filled
        stride=(*conv.stride[:-1], 1),
        padding=(*conv.padding[:-1], 0),
    )
    return Packing(x, weight, conv.padding[-1], folded)


def dense_copy(images: Images, channels: int, width: int | None = None) -> Images:
    n, _, *sides, own_width = images.shape
    return Images.dense(images.dtype, (n, channels, *sides, width or own_width), channels_last=True)
