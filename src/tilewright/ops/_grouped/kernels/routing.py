"""The routing takes a tile's number to its group, its rows and its range of K.

Whatever the tables hold, each route lies within the tensors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Job, Sizes
from tilewright.ops._gemm.kernels.steps import Chunk, Tile
from tilewright.ops._gemm.kernels.tiles import locate
from tilewright.ops._grouped.kernels.arguments import Routing, ZeroEmpty


class Cursor(NamedTuple):
    """A cursor says how far a program has come through groups of rows. Its tiles only ever grow."""

    group: Any
    start: Any
    end: Any
    first_tile: Any
    past_tile: Any


class Route(NamedTuple):
    """Past the last tile, it has neither rows nor K. With rows alone, it writes zeros."""

    group: Any
    top: Any
    bottom: Any  # of the group, and so perhaps not of the tile
    left: Any
    k_start: Any
    k_end: Any


@triton.jit
def first_cursor() -> Cursor:
    group, start, end, first_tile, past_tile = -1, 0, 0, 0, 0
    return Cursor(group, start, end, first_tile, past_tile)


@triton.jit
def route(
    tile: tl.tensor,
    cursor: Cursor,
    sizes: Sizes,
    routing: Routing,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Give a tile's route, and the cursor to find the next one with."""
    start, end, bottom = 0, sizes.k, sizes.m
    if routing.along_k:
        group, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
        if routing.starts is None:
            start = tl.load(routing.ends + group - 1, mask=group > 0, other=0)
        else:
            start = tl.load(routing.starts + group)
        start = _clamp(start, 0, sizes.k)
        end = _clamp(tl.load(routing.ends + group), start, sizes.k)
    else:
        if routing.row_groups is None:
            cursor = _seek(tile, cursor, sizes, routing, BLOCK_M, BLOCK_N)
            top, left = _locate_in_group(tile, cursor, sizes, BLOCK_M, BLOCK_N)
            group, bottom = cursor.group, cursor.end
        else:
            _, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
            group = tl.load(routing.row_groups + top)
        end = tl.where((group >= 0) & (group < routing.groups), end, 0)
    return Route(group, top, bottom, left, start, end), cursor


@triton.jit
def job_of(found: Route, routing: Routing, BLOCK_K: tl.constexpr) -> Job:
    """Its batch is a group whose weights and scales may be read, even for rows that have none."""
    at = (_clamp(found.group, 0, routing.groups - 1), found.top, found.left, found.bottom)
    steps = tl.cdiv(found.k_end - found.k_start, BLOCK_K)
    return Job(*at, first=0, last=steps, slot=0, others=0, own=found)


@triton.jit
def zero_empty(
    step: ZeroEmpty, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    return (tl.where(tile.job.last > 0, values[0], 0),)


@triton.jit
def _clamp(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def _seek(
    tile: tl.tensor,
    cursor: Cursor,
    sizes: Sizes,
    routing: Routing,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> Cursor:
    """The rows past the last group count as one more."""
    group, start, end, first_tile, past_tile = cursor
    while (tile >= past_tile) & (group < routing.groups):
        group += 1
        start, first_tile = end, past_tile
        end = tl.load(routing.ends + group, mask=group < routing.groups, other=sizes.m)
        end = _clamp(end, start, sizes.m)
        past_tile += tl.cdiv(end - start, BLOCK_M) * tl.cdiv(sizes.n, BLOCK_N)
    return Cursor(group, start, end, first_tile, past_tile)


@triton.jit
def _locate_in_group(
    tile: tl.tensor, cursor: Cursor, sizes: Sizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The tile order starts anew in each group, so that a wave shares one group's weights."""
    within = tile - cursor.first_tile
    group_tiles = sizes.group_m.value * tl.cdiv(sizes.n, BLOCK_N)
    above = within // group_tiles * sizes.group_m.value
    below = tl.cdiv(cursor.end - cursor.start, BLOCK_M) - above
    height = _clamp(below, 1, sizes.group_m.value)
    within %= group_tiles
    top = cursor.start + (above + within % height) * BLOCK_M
    # `abs` makes Triton 3.6 forget what it has inferred of this, which would cost vector loads.
    return tl.abs(tl.where(tile < cursor.past_tile, top, cursor.end)), within // height * BLOCK_N
