"""Each program does a tile, or a slice of K of a tile. The kernel takes any strides and any GPU.

An RMS norm needs no pass of its own: its weight scales the input as that is read, and its row
scale commutes with the product, so the squares are summed on the way and it is applied at the end.
"""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import Norm
from tilewright.ops._fused.kernels.parts import has_tile, own_columns
from tilewright.ops._gemm.kernels.arguments import Divisor, Exchange, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish_values
from tilewright.ops._gemm.kernels.norm import norm_factor
from tilewright.ops._gemm.kernels.scaling import multiply_tiles
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._gemm.kernels.tiles import addresses, locate

MAX_SLICES = tl.constexpr(64)


@triton.jit
def fused_pointer(
    a: Matrix,
    bs: tl.tuple,
    outs: tl.tuple,
    halves: tl.tuple,
    parts: tl.tuple,
    norm: Norm,
    sizes: Sizes,
    epilogue: Epilogue,
    exchange: Exchange,
    slices: Divisor,
    WEIGHTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K_DIVIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = BLOCK_N if parts[0].half is None else BLOCK_N // 2  # of the output
    tile, part, first, last = find_slice(sizes.k // BLOCK_K, slices)
    _, top, left = locate(tile, sizes, BLOCK_M, COLUMNS)
    rows, across = top + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    ks, has_row = tl.arange(0, BLOCK_K), rows < sizes.m
    b_tile, b_step, has_col = _weights(bs, parts, left, ks[:, None], across, WEIGHTS, BLOCK_N)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    for step in range(first, last):
        k = step * BLOCK_K + ks[None, :]
        a_tile, squares = _load_input(a, norm, rows, k, has_row, None, squares)
        weights = tl.load(b_tile + step * BLOCK_K * b_step, mask=has_col, other=0.0)
        acc = multiply_tiles(a_tile, weights, acc, PRECISION)
    if not K_DIVIDES and part == 0:
        start = sizes.k // BLOCK_K * BLOCK_K
        k = start + ks[None, :]
        a_tile, squares = _load_input(a, norm, rows, k, has_row, k < sizes.k, squares)
        inside = has_col & (start + ks[:, None] < sizes.k)
        weights = tl.load(b_tile + start * b_step, mask=inside, other=0.0)
        acc = multiply_tiles(a_tile, weights, acc, PRECISION)
    total = tl.sum(tl.where(rows - top == tl.arange(0, BLOCK_M)[None, :], squares, 0.0), 1)[:, None]

    if slices.value is not None:
        if norm.partials is not None:
            totals = norm.partials + tile * slices.value * BLOCK_M + rows - top
            tl.store(totals + part * BLOCK_M, total)
        partials, is_early = hand_in(acc, has_row, tile, part, slices, exchange)
        if is_early:
            return
        if norm.partials is not None:
            each = tl.arange(0, MAX_SLICES)[None, :]
            found = tl.load(totals + each * BLOCK_M, each < slices.value, 0.0, cache_modifier=".cg")
        acc = add_up(partials, has_row, tile, slices, exchange, GATHER)
        if norm.partials is not None:
            total = tl.sum(found, 1)[:, None]
    if norm.weight is not None:
        acc *= tl.rsqrt(total / sizes.k + norm.eps)
    cols = left + tl.arange(0, COLUMNS)[None, :]
    values = finish_values((acc,), epilogue, Tile(sizes.m, sizes.n, 0, left), rows, cols)
    _store(values, outs, halves, parts, has_row, rows, left, cols)


@triton.jit
def _weights(
    bs: tl.tuple,
    parts: tl.tuple,
    left: tl.tensor,
    ks: tl.tensor,
    across: tl.tensor,
    WEIGHTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """The result has the first step's addresses, each column's stride along K, and its mask."""
    cols, has_col = own_columns(parts[0], left, across, BLOCK_N)
    tile, step = addresses(bs[0], 0, ks, cols), bs[0].row
    for index in tl.static_range(1, WEIGHTS):
        cols, has = own_columns(parts[index], left, across, BLOCK_N)
        # A choice that Triton can see to hold for whole vectors keeps the loads wide.
        if parts[index].half is not None:
            takes = across // (BLOCK_N // 2) == index
        else:
            takes = left >= parts[index].start
        tile = tl.where(takes, addresses(bs[index], 0, ks, cols), tile)
        step = tl.where(takes, bs[index].row, step)
        has_col |= has
    return tile, step, has_col


@triton.jit
def _load_input(
    a: Matrix,
    norm: Norm,
    rows: tl.tensor,
    k: tl.tensor,
    has_row: tl.tensor,
    has_k: tl.tensor,
    squares: tl.tensor,
) -> tl.tuple:
    inside = has_row if has_k is None else has_row & has_k
    tile = tl.load(addresses(a, 0, rows, k), mask=inside, other=0.0)
    if norm.weight is not None:
        if has_k is None:
            weight = tl.load(norm.weight + k * norm.stride)
        else:
            weight = tl.load(norm.weight + k * norm.stride, mask=has_k, other=0.0)
        # They are its diagonal. A tile that only feeds products stays swizzled in shared memory.
        squares = tl.dot(tile, tile.T, squares, input_precision="ieee")
        tile = (tile.to(tl.float32) * norm_factor(weight, norm.adds_one)).to(tile.dtype)
    return tile, squares


@triton.jit
def _store(
    values: tl.tuple,
    outs: tl.tuple,
    halves: tl.tuple,
    parts: tl.tuple,
    has_row: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    cols: tl.tensor,
) -> None:
    """Store each value in an output of its own, or else the one value in its weight's output."""
    if len(values) == len(halves):
        for index in tl.static_range(len(values)):
            places = addresses(outs[index], halves[index], rows, cols)
            tl.store(places, values[index], mask=has_row & (cols < parts[0].n))
    else:
        for index in tl.static_range(len(halves)):
            if has_tile(parts[index], left):
                own = cols - parts[index].start
                places = addresses(outs[index], 0, rows, own)
                tl.store(places, values[0], mask=has_row & (own < parts[index].n))
