"""The hooks that share an RMS norm between the products around it. Gluon kernels call these too.

The main loop is bound by widening the weights, and has no room for the norm's weight. So the
product before applies that, to a second output. Rows are outputs here, and columns are tokens.
"""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.norm import norm_factor
from tilewright.ops._gemm.kernels.steps import Chunk, Tile
from tilewright.ops._gemm.kernels.tiles import addresses, load_addend, store_tile
from tilewright.ops._mixed.kernels.arguments import SQUARES_RUN, FinishNorm, PrepareNorm

RUN = tl.constexpr(SQUARES_RUN)


@triton.jit
def prepare_norm(
    step: PrepareNorm, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    value, rows, cols = values[0], chunk.rows, chunk.cols
    factor = norm_factor(load_addend(step.weight, tile, 0, rows, cols), step.adds_one)
    store_tile(step.weighted, tile, 0, rows, cols, (value * factor).to(chunk.dtype))

    RUNS: tl.constexpr = [value.shape[0] // RUN, RUN, value.shape[1]]
    inside = (rows < tile.m) & (cols < tile.n)
    sums = tl.sum(tl.where(inside, value * value, 0.0).reshape(RUNS), 1)[:, None, :]
    places = addresses(step.squares, 0, rows // RUN, cols).reshape(RUNS)
    tl.store(places, sums, mask=(inside & (rows % RUN == 0)).reshape(RUNS))
    return values


@triton.jit
def finish_norm(
    step: FinishNorm, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk
) -> tl.tuple:
    scales = norm_scales(step, chunk.rows % chunk.rows.shape[0], chunk.cols, tile)
    results = ()
    for index in tl.static_range(len(values)):
        results += (values[index] * scales,)
    return results


@triton.jit
def norm_scales(step: FinishNorm, lanes: tl.tensor, tokens: tl.tensor, tile: Tile) -> tl.tensor:
    """Give each token's 1 / RMS. `lanes` is a column that counts from 0, to share out the runs."""
    RUNS: tl.constexpr = (step.width + RUN - 1) // RUN
    sums = 0.0
    for first in tl.static_range(0, RUNS, lanes.shape[0]):
        inside = (first + lanes < RUNS) & (tokens < tile.n)
        sums += tl.load(addresses(step.squares, 0, first + lanes, tokens), mask=inside, other=0.0)
    return tl.rsqrt(tl.sum(sums, 0) / step.width + step.eps)[None, :]
