"""Computes what a softmax needs of each row: its largest value, and the sum of exponentials below.

A product's epilogue finds them for each tile, and a pass merges the tiles'.
"""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.steps import RowStatistics
from tilewright.ops._gemm.kernels.activations import LOG2_E
from tilewright.ops._gemm.kernels.arguments import Matrix
from tilewright.ops._gemm.kernels.steps import Chunk, Tile
from tilewright.ops._gemm.kernels.tiles import addresses


@triton.jit
def fold_statistics(
    step: RowStatistics, earlier: tl.tuple, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    """They are those of the logits as they are stored."""
    logits = _capped(values[0].to(chunk.dtype).to(tl.float32), step.cap)
    logits = tl.where(chunk.cols < tile.n, logits, -float("inf"))
    largest = tl.reduce(logits, 1, _larger)[:, None]
    found = largest, tl.sum(_exp_below(logits, largest), 1)[:, None]
    if chunk.place > 0:
        found = _merged(earlier, found)
    if chunk.place == chunk.total - 1:
        _store(step.maxima, step.totals, found, chunk.rows, tile.left // step.block_n, tile.m)
    return found


@triton.jit
def fused_statistics(
    maxima: Matrix,
    totals: Matrix,
    out_maxima: Matrix,
    out_totals: Matrix,
    m: tl.tensor,
    n: tl.tensor,
    CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Merge the statistics of each row's tiles. With no `totals`, it reads logits."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    largest = tl.full((BLOCK_M, 1), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_M, 1), tl.float32)
    for start in range(0, n, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)[None, :]
        inside = (rows < m) & (cols < n)
        values = tl.load(addresses(maxima, 0, rows, cols), inside, -float("inf")).to(tl.float32)
        if CAP is not None:
            values = tl.where(inside, _capped(values, CAP), -float("inf"))
        peak = tl.reduce(values, 1, _larger)[:, None]
        shares = _exp_below(values, peak)
        if totals.ptr is not None:
            shares *= tl.load(addresses(totals, 0, rows, cols), inside, 0.0)
        largest, total = _merged((largest, total), (peak, tl.sum(shares, 1)[:, None]))
    _store(out_maxima, out_totals, (largest, total), rows, 0, m)


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Give `CAP * tanh(x / CAP)`, to within a few last places of CAP."""
    if CAP is not None:
        x = CAP - 2 * CAP / (1.0 + tl.exp2(x * (2 * LOG2_E / CAP)))
    return x


@triton.jit
def _exp_below(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Give exp(x - largest), which is 0 and not NaN while all so far have been -inf."""
    return tl.exp2((x - tl.where(largest == -float("inf"), 0.0, largest)) * LOG2_E)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """A NaN wins, as it does in PyTorch. `tl.max` would pass over it."""
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _merged(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    largest = _larger(first[0], second[0])
    total = first[1] * _exp_below(first[0], largest) + second[1] * _exp_below(second[0], largest)
    return largest, total


@triton.jit
def _store(
    maxima: Matrix, totals: Matrix, found: tl.tuple, rows: tl.tensor, col: tl.tensor, m: tl.tensor
) -> None:
    tl.store(addresses(maxima, 0, rows, col), found[0], mask=rows < m)
    tl.store(addresses(totals, 0, rows, col), found[1], mask=rows < m)
