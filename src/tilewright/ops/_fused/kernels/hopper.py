"""The Hopper kernel for several weights that share an input.

Paired weights each fill half of a stage's tile. One wgmma takes the whole, so the gate costs the
main loop nothing, and a thread ends up with the same columns of both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright._triton.gluon import reshaped_tiles
from tilewright.ops._fused.kernels.parts import has_tile
from tilewright.ops._gemm.kernels.arguments import (
    Exchange,
    Job,
    Ring,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper import expect_tiles, fetch_a
from tilewright.ops._gemm.kernels.hopper_ring import allocate_ring, allocate_tiles, fetch, multiply
from tilewright.ops._gemm.kernels.hopper_skeleton import Op, run
from tilewright.ops._gemm.kernels.schedule import find_job
from tilewright.ops._gemm.kernels.steps import Epilogue


@gluon.jit
def fused_hopper(
    a: Tiled,
    bs: gl.tuple,
    parts: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    """`bs` has each weight's pieces. Paired ones that need a wgmma each count as one weight's."""
    IS_PAIRED: gl.constexpr = parts[0].half is not None
    if IS_PAIRED and len(bs) == 2:
        halves = allocate_tiles(bs[0][0].descriptor, 2 * tiling.stages)
        if bs[0][0].k_major:
            whole = reshaped_tiles(halves, tiling.stages, tiling.block_n, tiling.block_k)
        else:
            whole = reshaped_tiles(halves, tiling.stages, tiling.block_k, tiling.block_n)
        tiles, targets = (allocate_ring(a, (), tiling)[0], (whole,)), (halves,)
    else:
        tiles = allocate_ring(a, bs[0], tiling)
        targets = tiles[1]
    run(
        "fused_hopper",
        Op(_find, (IS_PAIRED,), _load, (a, bs, parts, targets), multiply, (a, bs[0])),
        tiles,
        sizes,
        schedule,
        epilogue,
        exchange,
        tiling,
    )


@gluon.jit
def _find(
    index: gl.tensor,
    cursor: gl.tensor,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
    IS_PAIRED: gl.constexpr,
) -> gl.tuple:
    COLUMNS: gl.constexpr = tiling.block_n // 2 if IS_PAIRED else tiling.block_n
    return find_job(index, cursor, sizes, schedule, tiling, COLUMNS)


@gluon.jit
def _load(
    ring: Ring,
    stage: gl.tensor,
    job: Job,
    step: gl.tensor,
    sizes: Sizes,
    tiling: Tiling,
    a: Tiled,
    bs: gl.tuple,
    parts: gl.tuple,
    targets: gl.tuple,
) -> None:
    k, full = step * tiling.block_k, ring.full.index(stage)
    expect_tiles(full, a, tiling)
    if parts[0].half is not None:
        for half in gl.static_range(2):
            if len(bs) == 2:
                fetch(bs[half][0], 0, job.left, k, full, targets[0].index(2 * stage + half))
            else:
                fetch(bs[0][half], 0, job.left, k, full, targets[half].index(stage))
    else:
        for index in gl.static_range(len(bs)):
            if len(bs) == 1 or has_tile(parts[index], job.left):
                for piece in gl.static_range(len(tiling.widths)):
                    start = job.left - parts[index].start + piece * tiling.widths[0]
                    fetch(bs[index][piece], 0, start, k, full, targets[piece].index(stage))
    fetch_a(ring, stage, 0, job.top, k, sizes, tiling, a)
