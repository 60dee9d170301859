"""Each program does a tile, or a slice of K of a tile. The kernel takes any strides and any GPU."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import (
    Divisor,
    Epilogue,
    Exchange,
    Matrix,
    Scales,
    Sizes,
)
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import add_product, scaled, zero_sums
from tilewright.ops._gemm.kernels.slices import add_up, find_slice, hand_in
from tilewright.ops._gemm.kernels.tiles import addresses, locate, store_tile


@triton.jit
def matmul_pointer(
    a: Matrix,
    b: Matrix,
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
) -> None:
    tile, part, first, last = find_slice(sizes.k // BLOCK_K, slices)
    batch, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    ks = tl.arange(0, BLOCK_K)

    acc = zero_sums(a.ptr.dtype.element_ty, BLOCK_M, BLOCK_N)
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

    if slices.value is not None:
        partials, is_early = hand_in(acc, rows < sizes.m, tile, part, slices, exchange)
        if is_early:
            return
        acc = add_up(partials, rows < sizes.m, tile, slices, exchange, GATHER)
    result = finish(scaled(acc, scales, sizes, rows, cols), epilogue, sizes, batch, rows, cols)
    store_tile(epilogue.out, sizes, batch, rows, cols, result)
