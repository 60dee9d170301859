"""This persistent kernel moves tiles by TMA, and Triton pipelines it across tile boundaries."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Matrix, Scales, Sizes, Tiled
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import add_product, zero_sums
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import locate, store_tile


@triton.jit
def matmul_tma(
    a: Tiled,
    b: Tiled,
    out: tl.tensor_descriptor,
    unaligned_out: Matrix,
    sizes: Sizes,
    scales: Scales,
    epilogue: Epilogue,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """If TMA cannot store the output, `out` is None."""
    programs = tl.num_programs(0)
    # Loads run ahead into the next tile, so the store keeps a counter of its own.
    stored = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), sizes.tiles, programs, flatten=True):
        batch, top, left = locate(tl.cast(tile, tl.int32), sizes, BLOCK_M, BLOCK_N)
        down, across = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
        acc = zero_sums(a.descriptor.dtype, BLOCK_M, BLOCK_N)
        for step in range(tl.cdiv(sizes.k, BLOCK_K)):
            a_tile = _load(a, batch, top, step * BLOCK_K, BLOCK_M, BLOCK_K)
            b_tile = _load(b, batch, left, step * BLOCK_K, BLOCK_N, BLOCK_K)
            acc = add_product(a_tile, b_tile.T, acc, scales, sizes, down, across, step * BLOCK_K)

        stored += programs
        batch, top, left = locate(stored, sizes, BLOCK_M, BLOCK_N)
        # Storing in halves frees enough shared memory for another stage.
        halves = acc.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        rows = top + tl.arange(0, BLOCK_M)[:, None]
        for half in tl.static_range(2):
            start = left + half * (BLOCK_N // 2)
            cols = start + tl.arange(0, BLOCK_N // 2)[None, :]
            result = finish(halves[half], epilogue, sizes, batch, rows, cols)
            if out is None:
                store_tile(unaligned_out, sizes, batch, rows, cols, result)
            else:
                out.store([batch, top, start], result.reshape(1, BLOCK_M, BLOCK_N // 2))


@triton.jit
def _load(
    operand: Tiled,
    batch: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The tile is [WIDTH, BLOCK_K]."""
    if not operand.batched:
        batch = 0
    if operand.k_major:
        return operand.descriptor.load([batch, start, k]).reshape(WIDTH, BLOCK_K)
    else:
        return operand.descriptor.load([batch, k, start]).reshape(BLOCK_K, WIDTH).T
