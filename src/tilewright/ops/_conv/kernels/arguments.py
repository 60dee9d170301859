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


class Slide(NamedTuple):
    """This is the sliding kernel's compile-time shape."""

    threads: int
    strip: int  # outputs of a line that one thread makes
    reach: int  # ... from so many inputs
    first_sure: int  # those from here up to `past_sure` lie in the image, in every strip
    past_sure: int
    sure_outputs: int  # that every strip has
    tall: int
    wide: int
    padded_taps: int  # a power of two
    stride_y: int
    stride_x: int
    filters: int
    multiplier: int  # filters for each channel
    has_ptx: bool
