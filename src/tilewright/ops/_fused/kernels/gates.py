"""The hooks of a gate's steps, which `steps.py` describes. Gluon kernels call these too."""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.steps import (
    GateGradient,
    GateWithSlopes,
    LoadTiles,
)
from tilewright.ops._gemm.kernels.steps import Chunk, Tile
from tilewright.ops._gemm.kernels.tiles import load_addend


@triton.jit
def load_tiles(
    step: LoadTiles, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    for index in tl.static_range(2):
        values += (load_addend(step.sources[index], tile, 0, chunk.rows, chunk.cols),)
    return values


@triton.jit
def gate_with_slopes(
    step: GateWithSlopes, held: tl.tensor, sums: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    opening, slope = step.with_slope(sums[0])
    return opening * sums[1], slope * sums[1], opening


@triton.jit
def gate_gradient(
    step: GateGradient, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    gradient, gate, up = values
    opening, slope = step.with_slope(gate)
    return gradient * up * slope, gradient * opening


@triton.jit
def identity_with_slope(x: tl.tensor) -> tl.tuple:
    return x, 1.0
