"""The kernels take their arguments in these groups."""

from typing import Any, NamedTuple


class Grid4(NamedTuple):
    """This is a pointer with the strides of [N, C, H, W], or of weights in the same order."""

    ptr: Any
    n: Any
    c: Any
    h: Any
    w: Any


class Axis(NamedTuple):
    """Output place `o` and tap `t` read input place `o * stride - padding + t * dilation`."""

    size: Any
    outputs: Any  # a Divisor
    taps: Any  # a Divisor
    stride: Any
    padding: Any
    dilation: Any
