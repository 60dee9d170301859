"""Adds up slices of the weights' gradient, in a fixed order, and lays it out as the weights are."""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Grid
from tilewright.ops._conv.kernels.window import offset_of, tap_and_channel
from tilewright.ops._gemm.kernels.arguments import Divisor


@triton.jit
def conv_sum_slices(
    partials: Grid,
    out: Grid,
    axes: tl.tuple,
    channel_runs: Divisor,
    slices: tl.tensor,
    pitch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """A row is one channel of one tap, and a column is a filter."""
    across = tl.cdiv(n, BLOCK_N)
    rows = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tap, channel = tap_and_channel(rows, axes, channel_runs, RUN)
    inside = (rows < m) & (cols < n)
    first = partials.ptr + (offset_of(partials, tap) + channel * partials.c) + cols * partials.n
    sums = tl.zeros((BLOCK_S, BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, slices, BLOCK_S):
        each = start + tl.arange(0, BLOCK_S)[:, None, None]
        wanted = inside[None, :, :] & (each < slices)
        sums += tl.load(first[None, :, :] + each * pitch, mask=wanted, other=0.0)
    places = out.ptr + (offset_of(out, tap) + channel * out.c) + cols * out.n
    tl.store(places, tl.sum(sums, 0), mask=inside)
