"""This implicit product takes any stride, padding, dilation, channel count, layout and GPU.

A row is an output pixel. K runs through the channels of one tap after another, with no gaps.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Grid, Groups
from tilewright.ops._conv.kernels.phases import count_taps, enter_phase, pixel_of, weights_tap
from tilewright.ops._conv.kernels.window import (
    are_inside,
    dilated,
    group_of,
    offset_of,
    tap_and_channel,
    window_of,
)
from tilewright.ops._gemm.kernels.arguments import Divisor, Exchange, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import multiply_tiles
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._gemm.kernels.tiles import locate, store_tile


@triton.jit
def conv_pointer(
    x: Grid,
    weight: Grid,
    axes: tl.tuple,
    phases: tl.tuple,
    groups: Groups,
    channel_runs: Divisor,
    sizes: Sizes,
    pixels: tl.tensor,
    out: Matrix,
    epilogue: Epilogue,
    exchange: Exchange,
    slices: Divisor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    """`pixels` counts the output's, and is None unless that has several phases."""
    tile, part, first, last = find_slice(tl.cdiv(sizes.k, BLOCK_K), slices)
    phase, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
    own, last_tap = enter_phase(phase, axes, phases)
    if pixels is not None:
        last = tl.cdiv(count_taps(own) * channel_runs.value * RUN, BLOCK_K)
    first_channel, first_filter, end, left = group_of(left, sizes.n, groups, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = first_filter + left + tl.arange(0, BLOCK_N)[None, :]
    image, corner = window_of(rows, own)
    windows = x.ptr + image * x.n + first_channel * x.c + offset_of(x, corner)
    if len(phases) == 0:
        filters = weight.ptr + cols * weight.n
    else:
        filters = weight.ptr + (cols - first_filter) * weight.n + first_channel * weight.c

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)
        tap, channel = tap_and_channel(k[None, :], own, channel_runs, RUN)
        offsets = dilated(tap, own)
        inside = are_inside(corner, offsets, own) & (rows < sizes.m) & (tap[0] < own[0].taps.value)
        x_tile = tl.load(windows + (offset_of(x, offsets) + channel * x.c), mask=inside, other=0.0)

        tap, channel = tap_and_channel(k[:, None], own, channel_runs, RUN)
        places = offset_of(weight, weights_tap(tap, last_tap, phases)) + channel * weight.c
        wanted = (cols < end) & (tap[0] < own[0].taps.value)
        acc = multiply_tiles(
            x_tile, tl.load(filters + places, mask=wanted, other=0.0), acc, PRECISION
        )

    if slices.value is not None:
        partials, is_early = hand_in(acc, rows < sizes.m, tile, part, slices, exchange)
        if is_early:
            return
        acc = add_up(partials, rows < sizes.m, tile, slices, exchange, GATHER)
    if pixels is None:
        bounds = Tile(sizes.m, end, 0, 0)
    else:
        pixel, is_real = pixel_of(rows, phase, axes, phases)
        rows, bounds = tl.where(is_real, pixel, pixels), Tile(pixels, end, 0, 0)
    store_tile(out, bounds, 0, rows, cols, finish(acc, epilogue, bounds, 0, rows, cols))
