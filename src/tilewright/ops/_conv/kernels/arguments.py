"""The kernels take their arguments in these groups."""

from typing import Any, NamedTuple

from tilewright._core.launch import Function
from tilewright.ops._gemm.kernels.arguments import Divisor


class Grid(NamedTuple):
    """A pointer with the strides of [N, C, D, H, W], or of weights in the same order."""

    ptr: Any
    n: Any
    c: Any
    d: Any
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


class Phase(NamedTuple):
    """`walks.py` describes it. The first three make a Divisor."""

    taps: Any
    multiplier: Any
    shift: Any
    last_tap: Any
    padding: Any


class Phases(NamedTuple):
    """A transposed convolution has these for each axis. Any other has an empty tuple."""

    each: Any
    count: Any  # a Divisor
    tap_step: Any
    all_taps: Any
    all_outputs: Any


class Groups(NamedTuple):
    """Each member is None if there is one group."""

    tiles: Any = Divisor(None, None, None)  # across one group's filters
    channels: Any = None
    filters: Any = None


class PhaseStore(NamedTuple):
    """A step that stores the rows of one phase, which is the tile's batch entry."""

    axes: Any
    phases: Any
    out: Any
    on_chunk: Any = Function(f"{__package__}.hopper:store_phase")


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
    is_mirrored: bool  # the taps are taken in reverse
    has_ptx: bool
