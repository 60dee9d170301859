"""These find the input's places for the implicit product's rows and steps. Gluon calls them too."""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis
from tilewright.ops._gemm.kernels.tiles import divide


@triton.jit
def window_of(row: tl.tensor, down: Axis, across: Axis) -> tl.tuple:
    """The result is an output pixel's image, and the corner of its window."""
    line, x = divide(row, across.outputs)
    image, y = divide(line, down.outputs)
    return image, y * down.stride - down.padding, x * across.stride - across.padding


@triton.jit
def is_inside(place: tl.tensor, axis: Axis) -> tl.tensor:
    return (place >= 0) & (place < axis.size)
