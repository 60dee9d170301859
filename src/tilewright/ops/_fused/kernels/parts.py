"""Finds which of a tile's columns are each weight's. Gluon kernels call these too.

A tile's `left` is in the output's columns, so that of a pair moves by half a tile at a time.
"""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import Part
from tilewright.ops._fused.kernels.steps import AddPartsBias
from tilewright.ops._gemm.kernels.steps import Tile
from tilewright.ops._gemm.kernels.tiles import addresses


@triton.jit
def has_tile(part: Part, left: tl.tensor) -> tl.tensor:
    return (left >= part.start) & (left < part.start + part.n)


@triton.jit
def own_columns(part: Part, left: tl.tensor, across: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """For places across a tile, give their columns in one weight, and say which it has."""
    if part.half is not None:
        cols = left + across % (BLOCK_N // 2)
        return cols, (across // (BLOCK_N // 2) == part.half) & (cols < part.n)
    else:
        cols = left - part.start + across
        return cols, (cols >= 0) & (cols < part.n)


@triton.jit
def load_bias(
    step: AddPartsBias, left: tl.tensor, across: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    cols, has = own_columns(step.part, left, across, BLOCK_N)
    return tl.load(addresses(step.bias, 0, 0, cols), mask=has, other=0.0).to(tl.float32)


@triton.jit
def add_bias(step: AddPartsBias, held: tl.tensor, chunks: tl.tuple, tile: Tile) -> tl.tuple:
    acc = chunks[0][0]
    across = tl.arange(0, acc.shape[1])[None, :]
    return ((acc + load_bias(step, tile.left, across, acc.shape[1]),),)
