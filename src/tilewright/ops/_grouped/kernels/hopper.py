"""The Hopper kernel for grouped products: the dense loads and multiply, on the routing's tiles.

TMA clips a box only at a tensor's edges, and a group may end anywhere. So it is shown windows, each
a box high and one row after the last, and a short box hangs over the edge of one.

A store starts some way into the window that ends with the group, so its descriptor begins before
the tensor. A load may not: it faults if its descriptor's first address is unmapped. It starts above
the window that begins with its rows, and gets its zeros first, which a sum along K cannot tell.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._gemm.kernels.arguments import (
    Exchange,
    Job,
    Ring,
    Scales,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper import load_stage, multiply_scaled
from tilewright.ops._gemm.kernels.hopper_accumulators import indices
from tilewright.ops._gemm.kernels.hopper_promotion import allocate_block_scales
from tilewright.ops._gemm.kernels.hopper_ring import allocate_ring
from tilewright.ops._gemm.kernels.hopper_skeleton import Op, run
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._grouped.kernels.arguments import Routing, ZeroStrays
from tilewright.ops._grouped.kernels.routing import Cursor, first_cursor, job_of, route


@gluon.jit
def grouped_hopper(
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    routing: Routing,
    scales: Scales,
    epilogue: Epilogue,
    tiling: Tiling,
) -> None:
    tiles, staged = allocate_ring(a, bs, tiling), allocate_block_scales(scales, tiling)
    run(
        "grouped_hopper",
        Op(
            _find,
            (routing,),
            _load,
            (routing, a, bs, scales, staged),
            multiply_scaled,
            (a, bs, scales, staged),
            first_cursor(),
            is_ragged=True,
        ),
        tiles,
        sizes,
        schedule,
        epilogue,
        Exchange(),
        tiling,
    )


@gluon.jit
def _find(
    index: gl.tensor,
    cursor: Cursor,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
    routing: Routing,
) -> gl.tuple:
    tile = gl.program_id(0) + index * gl.num_programs(0)
    found, cursor = route(tile, cursor, sizes, routing, tiling.block_m, tiling.block_n)
    return job_of(found, routing, tiling.block_k), cursor


@gluon.jit
def _load(
    ring: Ring,
    stage: gl.tensor,
    job: Job,
    step: gl.tensor,
    sizes: Sizes,
    tiling: Tiling,
    routing: Routing,
    a: Tiled,
    bs: gl.tuple,
    scales: Scales,
    staged: gl.tuple,
) -> None:
    batch, k = job.batch, step * tiling.block_k
    if routing.along_k:
        batch = job.own.k_start + k
        k = gl.minimum(job.own.k_end - batch - tiling.block_k, 0)
    at = (batch, job.top, job.left, k)
    load_stage(ring, stage, at, step, sizes, tiling, a, bs, scales, staged)


@gluon.jit
def zero_strays(step: ZeroStrays, held: gl.tensor, chunks: gl.tuple, tile: Tile) -> gl.tuple:
    kept = ()
    for index in gl.static_range(len(chunks)):
        rows = tile.top + indices(chunks[index][0])[0]
        is_real = gl.load(step.row_groups + rows, mask=rows < tile.m) == tile.job.own.group
        kept += ((gl.where(is_real, chunks[index][0], 0.0),),)
    return kept


@gluon.jit
def corner_in_matrix(tile: Tile) -> gl.tuple:
    return 0, tile.top


@gluon.jit
def corner_in_window(tile: Tile) -> gl.tuple:
    """Give the first two coordinates of the box that holds a tile's rows of its group."""
    rows = gl.minimum(tile.job.bottom - tile.top, tile.tiling.rows)
    return tile.top + rows, tile.tiling.rows - rows
