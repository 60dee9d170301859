"""Each program does a tile, or a slice of K of a tile. The kernel takes any strides and any GPU."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import (
    Divisor,
    Exchange,
    Matrix,
    Scales,
    Sizes,
)
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import add_product, zero_sums
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in, steps_of
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import addresses, locate, store_tile


@triton.jit
def matmul_pointer(
    a: Matrix,
    b: Matrix,
    out: Matrix,
    sizes: Sizes,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    slices: Divisor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K_DIVIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    GATHER: tl.constexpr,
    IN_TURN: tl.constexpr,
) -> None:
    """With IN_TURN, one program sums all of a tile's slices, to the bits that several would get."""
    steps = sizes.k // BLOCK_K
    if IN_TURN:
        tile = tl.program_id(0)
    else:
        tile, part, first, last = find_slice(steps, slices)
    batch, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    at = (batch, rows, cols)

    if IN_TURN:
        acc = zero_sums(a.ptr.dtype.element_ty, BLOCK_M, BLOCK_N)
        for part in range(slices.value):
            first, last = steps_of(part, steps, slices)
            acc += _sum(a, b, sizes, scales, at, part, first, last, BLOCK_K, K_DIVIDES, PRECISION)
    else:
        acc = _sum(a, b, sizes, scales, at, part, first, last, BLOCK_K, K_DIVIDES, PRECISION)
        if slices.value is not None:
            partials, is_early = hand_in(acc, rows < sizes.m, tile, part, slices, exchange)
            if is_early:
                return
            acc = add_up(partials, rows < sizes.m, tile, slices, exchange, GATHER)
    result = finish(acc, epilogue, sizes, batch, rows, cols)
    store_tile(out, sizes, batch, rows, cols, result)


@triton.jit
def _sum(
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    scales: Scales,
    at: tl.tuple,
    part: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK_K: tl.constexpr,
    K_DIVIDES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Sum a slice's steps. The first slice also has the ragged end of K."""
    batch, rows, cols = at
    ks = tl.arange(0, BLOCK_K)
    acc = zero_sums(a.ptr.dtype.element_ty, rows.shape[0], cols.shape[1])
    for step in range(first, last):
        k = step * BLOCK_K + ks
        a_tile = tl.load(addresses(a, batch, rows, k[None, :]), mask=rows < sizes.m, other=0.0)
        b_tile = tl.load(addresses(b, batch, k[:, None], cols), mask=cols < sizes.n, other=0.0)
        acc = add_product(a_tile, b_tile, acc, scales, sizes, rows, cols, step * BLOCK_K, PRECISION)
    # The ragged end is peeled off, since a K mask in the loop can rule out vector loads.
    if not K_DIVIDES and part == 0:
        start = sizes.k // BLOCK_K * BLOCK_K
        k = start + ks
        a_inside = (rows < sizes.m) & (k[None, :] < sizes.k)
        b_inside = (cols < sizes.n) & (k[:, None] < sizes.k)
        a_tile = tl.load(addresses(a, batch, rows, k[None, :]), mask=a_inside, other=0.0)
        b_tile = tl.load(addresses(b, batch, k[:, None], cols), mask=b_inside, other=0.0)
        acc = add_product(a_tile, b_tile, acc, scales, sizes, rows, cols, start, PRECISION)
    return acc
