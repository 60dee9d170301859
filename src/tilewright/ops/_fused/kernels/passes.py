"""These passes over memory run beside a product that has not taken their work over."""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import Norm
from tilewright.ops._gemm.kernels.arguments import Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish_values
from tilewright.ops._gemm.kernels.norm import norm_factor
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._gemm.kernels.tiles import addresses


@triton.jit
def fused_norm(a: Matrix, out: Matrix, norm: Norm, k: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each program does a row. Its second reading comes from the cache."""
    row, ks = tl.program_id(0), tl.arange(0, BLOCK)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, k, BLOCK):
        x = tl.load(addresses(a, 0, row, start + ks), start + ks < k, 0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / k + norm.eps)
    for start in range(0, k, BLOCK):
        cols = start + ks
        x = tl.load(addresses(a, 0, row, cols), cols < k).to(tl.float32)
        weight = norm_factor(tl.load(norm.weight + cols * norm.stride, cols < k), norm.adds_one)
        tl.store(addresses(out, 0, row, cols), x * scale * weight, cols < k)


@triton.jit
def fused_pointwise(
    products: tl.tuple,
    outs: tl.tuple,
    halves: tl.tuple,
    sizes: Sizes,
    epilogue: Epilogue,
    WEIGHTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Run an epilogue on sums that are in memory."""
    across = tl.cdiv(sizes.n, BLOCK_N)
    rows = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside, sums = (rows < sizes.m) & (cols < sizes.n), ()
    for index in tl.static_range(WEIGHTS):
        sums += (tl.load(addresses(products[index], 0, rows, cols), inside).to(tl.float32),)
    values = finish_values(sums, epilogue, Tile(sizes.m, sizes.n, 0, 0), rows, cols)
    for index in tl.static_range(len(values)):
        tl.store(addresses(outs[index], halves[index], rows, cols), values[index], inside)
