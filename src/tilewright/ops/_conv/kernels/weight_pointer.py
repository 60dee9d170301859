"""The weights' gradient for any stride, padding, dilation, channel count, layout and GPU.

A row is one channel of one tap, a column is a filter, and K runs through the output's pixels.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Grid, Groups
from tilewright.ops._conv.kernels.window import (
    are_inside,
    dilated,
    group_of,
    offset_of,
    tap_and_channel,
    window_of,
)
from tilewright.ops._gemm.kernels.arguments import Divisor, Exchange, Matrix, Sizes
from tilewright.ops._gemm.kernels.scaling import multiply_tiles
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in
from tilewright.ops._gemm.kernels.tiles import addresses, locate


@triton.jit
def conv_weight_pointer(
    x: Grid,
    grad: Matrix,
    out: Grid,
    axes: tl.tuple,
    groups: Groups,
    channel_runs: Divisor,
    sizes: Sizes,
    exchange: Exchange,
    slices: Divisor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    tile, part, first, last = find_slice(tl.cdiv(sizes.k, BLOCK_K), slices)
    _, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
    first_channel, first_filter, end, left = group_of(left, sizes.n, groups, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = first_filter + left + tl.arange(0, BLOCK_N)[None, :]
    tap, channel = tap_and_channel(rows, axes, channel_runs, RUN)
    offsets, has_row = dilated(tap, axes), rows < sizes.m
    taps = x.ptr + offset_of(x, offsets) + (first_channel + channel) * x.c

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        pixels = step * BLOCK_K + tl.arange(0, BLOCK_K)
        image, corner = window_of(pixels[None, :], axes)
        inside = are_inside(corner, offsets, axes) & has_row & (pixels[None, :] < sizes.k)
        x_tile = tl.load(taps + (image * x.n + offset_of(x, corner)), mask=inside, other=0.0)
        wanted = (pixels[:, None] < sizes.k) & (cols < end)
        grad_tile = tl.load(addresses(grad, 0, pixels[:, None], cols), mask=wanted, other=0.0)
        acc = multiply_tiles(x_tile, grad_tile, acc, PRECISION)

    if slices.value is not None:
        partials, is_early = hand_in(acc, has_row, tile, part, slices, exchange)
        if is_early:
            return
        acc = add_up(partials, has_row, tile, slices, exchange, GATHER)
    places = out.ptr + (offset_of(out, tap) + channel * out.c) + cols * out.n
    tl.store(places, acc, mask=has_row & (cols < end))
