"""This implicit product takes any stride, padding, dilation, channel count, layout and GPU.

A row is an output pixel. K runs through the channels of one tap after another, with no gaps.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid4
from tilewright.ops._conv.kernels.window import is_inside, window_of
from tilewright.ops._gemm.kernels.arguments import Divisor, Exchange, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import multiply_tiles
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import divide, divide_runs, locate, store_tile


@triton.jit
def conv_pointer(
    x: Grid4,
    weight: Grid4,
    down: Axis,
    across: Axis,
    channel_runs: Divisor,
    sizes: Sizes,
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
    tile, part, first, last = find_slice(tl.cdiv(sizes.k, BLOCK_K), slices)
    _, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    image, corner_y, corner_x = window_of(rows, down, across)
    windows = x.ptr + image * x.n + corner_y * x.h + corner_x * x.w
    filters = weight.ptr + cols * weight.n

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)
        tap_y, tap_x, channel = _tap_of(k[None, :], across, channel_runs, RUN)
        dy, dx = tap_y * down.dilation, tap_x * across.dilation
        inside = is_inside(corner_y + dy, down) & is_inside(corner_x + dx, across)
        inside &= (rows < sizes.m) & (tap_y < down.taps.value)
        x_tile = tl.load(windows + (dy * x.h + dx * x.w + channel * x.c), mask=inside, other=0.0)

        tap_y, tap_x, channel = _tap_of(k[:, None], across, channel_runs, RUN)
        places = tap_y * weight.h + tap_x * weight.w + channel * weight.c
        wanted = (cols < sizes.n) & (tap_y < down.taps.value)
        acc = multiply_tiles(
            x_tile, tl.load(filters + places, mask=wanted, other=0.0), acc, PRECISION
        )

    if slices.value is not None:
        partials, is_early = hand_in(acc, rows < sizes.m, tile, part, slices, exchange)
        if is_early:
            return
        acc = add_up(partials, rows < sizes.m, tile, slices, exchange, GATHER)
    store_tile(out, sizes, 0, rows, cols, finish(acc, epilogue, sizes, 0, rows, cols))


@triton.jit
def _tap_of(k: tl.tensor, across: Axis, channel_runs: Divisor, RUN: tl.constexpr) -> tl.tuple:
    tap, channel = divide_runs(k, channel_runs, RUN)
    tap_y, tap_x = divide(tap, across.taps)
    return tap_y, tap_x, channel
