"""Finds the input's places for the implicit product's rows and steps. Gluon calls these too.

`axes` has an Axis for each of one to three dimensions, and a place is a tuple as long.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid, Groups
from tilewright.ops._gemm.kernels.arguments import Divisor
from tilewright.ops._gemm.kernels.tiles import divide, divide_runs


@triton.jit
def output_of(row: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """Give a row's image, and its place in that."""
    place = ()
    for axis in tl.static_range(len(axes) - 1, -1, -1):
        row, along = divide(row, axes[axis].outputs)
        place = (along,) + place
    return row, place


@triton.jit
def window_of(row: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """Give a row's image, and the corner of its window."""
    image, place = output_of(row, axes)
    corner = ()
    for axis in tl.static_range(len(axes)):
        corner += (place[axis] * axes[axis].stride - axes[axis].padding,)
    return image, corner


@triton.jit
def tap_of(index: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """Give a tap's place in the window. One past the last lies outside the first axis."""
    place = ()
    for axis in tl.static_range(len(axes) - 1, 0, -1):
        index, along = divide(index, axes[axis].taps)
        place = (along,) + place
    return (index,) + place


@triton.jit
def tap_and_channel(k: tl.tensor, axes: tl.tuple, runs: Divisor, RUN: tl.constexpr) -> tl.tuple:
    """K goes through the channels of one tap after another, which are `runs` runs of RUN."""
    index, channel = divide_runs(k, runs, RUN)
    return tap_of(index, axes), channel


@triton.jit
def dilated(tap: tl.tuple, axes: tl.tuple) -> tl.tuple:
    offsets = ()
    for axis in tl.static_range(len(axes)):
        offsets += (tap[axis] * axes[axis].dilation,)
    return offsets


@triton.jit
def offset_of(grid: Grid, place: tl.tuple) -> tl.tensor:
    offset = place[len(place) - 1] * grid.w
    if len(place) > 1:
        offset += place[len(place) - 2] * grid.h
    if len(place) > 2:
        offset += place[0] * grid.d
    return offset


@triton.jit
def is_inside(place: tl.tensor, axis: Axis) -> tl.tensor:
    return (place >= 0) & (place < axis.size)


@triton.jit
def are_inside(corner: tl.tuple, offsets: tl.tuple, axes: tl.tuple) -> tl.tensor:
    inside = is_inside(corner[0] + offsets[0], axes[0])
    for axis in tl.static_range(1, len(axes)):
        inside &= is_inside(corner[axis] + offsets[axis], axes[axis])
    return inside


@triton.jit
def group_of(left: tl.tensor, n: tl.tensor, groups: Groups, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Give a tile's group's first channel, first filter and end, and its own place in the group."""
    if groups.channels is None:
        return 0, 0, n, left
    else:
        group, tile = divide(left // BLOCK_N, groups.tiles)
        first = group * groups.filters
        return group * groups.channels, first, first + groups.filters, tile * BLOCK_N
