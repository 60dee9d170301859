"""Each program does a tile, or a slice of K of a tile. The kernel takes any strides and any GPU."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import (
    Divisor,
    Exchange,
    Matrix,
    Sizes,
)
from tilewright.ops._gemm.kernels.epilogue import finish_values
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._gemm.kernels.tiles import addresses, locate, store_tile
from tilewright.ops._mixed.kernels import arguments
from tilewright.ops._mixed.kernels.arguments import GroupScales, Weights

RUN = tl.constexpr(arguments.RUN)
PLANES = tl.constexpr(arguments.PLANES)


@triton.jit
def mixed_pointer(
    weights: Weights,
    inputs: Matrix,
    groups: GroupScales,
    zeros: Matrix,
    out: Matrix,
    sizes: Sizes,
    epilogue: Epilogue,
    exchange: Exchange,
    slices: Divisor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    tile, part, first, last = find_slice(tl.cdiv(sizes.k, BLOCK_K), slices)
    HEIGHT: tl.constexpr = BLOCK_M if weights.up_start is None else BLOCK_M // 2  # of the output
    _, top, left = locate(tile, sizes, HEIGHT, BLOCK_N)
    down = tl.arange(0, BLOCK_M)[:, None]
    if weights.up_start is None:
        rows, has_row = top + down, top + down < sizes.m
    else:
        rows = top + down % HEIGHT + down // HEIGHT * weights.up_start
        has_row = top + down % HEIGHT < sizes.m
    cols = left + tl.arange(0, BLOCK_N)[None, :]

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        inside = (ks < sizes.k) & (cols < sizes.n)
        x = tl.load(addresses(inputs, 0, ks, cols), mask=inside, other=0.0)
        w = _load_weights(weights, sizes, rows, has_row, step, BLOCK_K).to(tl.float32)
        if groups.group is not None:
            if zeros.ptr is not None:
                w -= _load_groups(zeros, groups, sizes, rows, has_row, step, BLOCK_K).to(tl.float32)
            scale = _load_groups(groups.source, groups, sizes, rows, has_row, step, BLOCK_K)
            w *= scale.to(x.dtype).to(tl.float32)
        elif zeros.ptr is not None:
            has_zero = True if zeros.row is None else has_row
            w -= tl.load(addresses(zeros, 0, rows, 0), mask=has_zero, other=0.0).to(tl.float32)
        acc = tl.dot(w.to(x.dtype), x, acc)

    if slices.value is not None:
        partials, is_early = hand_in(acc, cols < sizes.n, tile, part, slices, exchange)
        if is_early:
            return
        acc = add_up(partials, cols < sizes.n, tile, slices, exchange, GATHER)
    if weights.up_start is None:
        sums = (acc,)
    else:
        sums = acc.reshape(2, HEIGHT, BLOCK_N).permute(1, 2, 0).split()
    outputs = top + tl.arange(0, HEIGHT)[:, None]
    results = finish_values(sums, epilogue, Tile(sizes.m, sizes.n, 0, 0), outputs, cols)
    store_tile(out, sizes, 0, outputs, cols, results[0])


@triton.jit
def _load_weights(
    weights: Weights,
    sizes: Sizes,
    rows: tl.tensor,
    has_row: tl.tensor,
    step: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    if weights.bits == 8:
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = has_row & (ks < sizes.k)
        return tl.load(addresses(weights.source, 0, rows, ks), mask=inside, other=0.0)
    else:
        places = step * (BLOCK_K // PLANES) + tl.arange(0, BLOCK_K // PLANES)[None, :]
        inside = has_row & (places < tl.cdiv(sizes.k, RUN) * (RUN // PLANES))
        words = tl.load(addresses(weights.source, 0, rows, places), mask=inside, other=0)
        words = words.to(tl.int32).reshape(rows.shape[0], BLOCK_K // RUN, 1, RUN // PLANES)
        to_top = 28 - 4 * tl.arange(0, PLANES)[None, None, :, None]
        return (words << to_top >> 28).reshape(rows.shape[0], BLOCK_K)


@triton.jit
def _load_groups(
    source: Matrix,
    groups: GroupScales,
    sizes: Sizes,
    rows: tl.tensor,
    has_row: tl.tensor,
    step: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The source has a value for each group, which each of the step's weights gets."""
    SPANS: tl.constexpr = BLOCK_K // groups.span
    ks = step * BLOCK_K + tl.arange(0, SPANS)[None, :] * groups.span
    inside = has_row & (ks < sizes.k)
    values = tl.load(addresses(source, 0, rows, ks // groups.group), mask=inside, other=0.0)
    values = values[:, :, None].broadcast_to(rows.shape[0], SPANS, groups.span)
    return values.reshape(rows.shape[0], BLOCK_K)
