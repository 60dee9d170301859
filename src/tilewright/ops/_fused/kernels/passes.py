"""These passes over memory run beside a product that has not taken their work over."""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import Finish, Norm
from tilewright.ops._fused.kernels.finish import (
    exp_below,
    finished,
    larger,
    load_kept,
    merge_statistics,
    store_statistics,
)
from tilewright.ops._gemm.kernels.arguments import Matrix, Sizes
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
        weight = tl.load(norm.weight + cols * norm.stride, cols < k).to(tl.float32)
        tl.store(addresses(out, 0, row, cols), x * scale * weight, cols < k)


@triton.jit
def fused_pointwise(
    products: tl.tuple,
    outs: tl.tuple,
    kept: tl.tuple,
    finish: Finish,
    sizes: Sizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    across = tl.cdiv(sizes.n, BLOCK_N)
    rows = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside, sums = (rows < sizes.m) & (cols < sizes.n), ()
    for index in tl.static_range(finish.weights):
        sums += (tl.load(addresses(products[index], 0, rows, cols), inside).to(tl.float32),)
    sums += load_kept(kept, finish, sizes, rows, cols)
    values = finished(finish, sums, outs[0].ptr.dtype.element_ty)
    for index in tl.static_range(len(values)):
        tl.store(addresses(outs[index], finish.halves[index], rows, cols), values[index], inside)


@triton.jit
def fused_statistics(
    maxima: Matrix,
    totals: Matrix,
    out_maxima: Matrix,
    out_totals: Matrix,
    m: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """This merges the softmax statistics of each row's tiles. With no `totals`, it reads logits."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    largest = tl.full((BLOCK_M, 1), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_M, 1), tl.float32)
    for start in range(0, n, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)[None, :]
        inside = (rows < m) & (cols < n)
        values = tl.load(addresses(maxima, 0, rows, cols), inside, -float("inf")).to(tl.float32)
        peak = tl.reduce(values, 1, larger)[:, None]
        shares = exp_below(values, peak)
        if totals.ptr is not None:
            shares *= tl.load(addresses(totals, 0, rows, cols), inside, 0.0)
        largest, total = merge_statistics((largest, total), (peak, tl.sum(shares, 1)[:, None]))
    store_statistics(out_maxima, out_totals, (largest, total), rows, 0, m)
