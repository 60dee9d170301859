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
    weight: Images | None
    margin: int  # columns of zeros before the first of `x`
    conv: Conv  # over the copies


@lru_cache(maxsize=64)
def packing(conv: Conv) -> Packing:
    vector = VECTOR_BYTES // conv.x.item_bytes
    if conv.folds:
        return _folded(conv, vector)
    channels = cdiv(conv.channels, vector) * vector
    is_whole = channels == conv.channels
    weight_fits = is_whole and conv.weight.is_aligned and conv.weight.by_pixel is not None
    x = None if is_whole and conv.x.is_aligned else _copy(conv.x, channels)
    weight = None if weight_fits else _copy(conv.weight, channels)
    return Packing(x, weight, 0, replace(conv, x=x or conv.x, weight=weight or conv.weight))


def _folded(conv: Conv, vector: int) -> Packing:
    """Channels are padded only until each window starts on a 16-byte boundary.

    The windows overlap in the copy, which is therefore hardly larger than the input.
    """
    stride, taps, outputs = conv.stride[1], conv.weight.shape[3], conv.out.shape[3]
    unit = vector // gcd(vector, stride)
    channels = cdiv(conv.channels, unit) * unit
    per_vector = vector // gcd(vector, channels)  # pixels, of which a line has a whole number
    widths = (
        cdiv(width, per_vector) * per_vector for width in ((outputs - 1) * stride + taps, taps)
    )
    x, weight = map(_copy, (conv.x, conv.weight), (channels, channels), widths)

    def as_windows(copy: Images, count: int, width: int) -> Images:
        (n, _, h, _), (between, _, line, _) = copy.shape, copy.strides
        return Images.of(
            copy.dtype, (n, width * channels, h, count), (between, 1, line, stride * channels)
        )

    folded = replace(
        conv,
        x=as_windows(x, outputs, taps),
        weight=as_windows(weight, 1, weight.shape[3]),  # its zeros are faster to read than to fill
        stride=(conv.stride[0], 1),
        padding=(conv.padding[0], 0),
    )
    return Packing(x, weight, conv.padding[1], folded)


def _copy(images: Images, channels: int, width: int | None = None) -> Images:
    n, _, h, w = images.shape
    return Images.dense(images.dtype, (n, channels, h, width or w), channels_last=True)
