"""The weights' gradient on the Hopper skeleton.

A step is a run of output pixels. Each warpgroup's rows are channels of one tap, which TMA's im2col
mode brings for those pixels. With the taps as rows, a layer of 64 channels still has a large tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright._triton.im2col import im2col_load, pack_tap, pack_window
from tilewright.ops._conv.kernels.arguments import Groups
from tilewright.ops._conv.kernels.window import dilated, group_of, tap_of, window_of
from tilewright.ops._gemm.kernels.arguments import (
    Divisor,
    Exchange,
    Job,
    Ring,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper import expect_tiles
from tilewright.ops._gemm.kernels.hopper_ring import allocate_ring, fetch, multiply
from tilewright.ops._gemm.kernels.hopper_skeleton import Op, run
from tilewright.ops._gemm.kernels.schedule import find_job
from tilewright.ops._gemm.kernels.slices import steps_of
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import divide


@gluon.jit
def conv_weight_hopper(
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
    axes: gl.tuple,
    groups: Groups,
    tap_rows: Divisor,
    slices: Divisor,
) -> None:
    """With `slices`, a tile's batch entry is its slice of K."""
    run(
        "conv_weight_hopper",
        Op(_find, (axes, groups, tap_rows, slices), _load, (a, bs, axes), multiply, (a, bs)),
        allocate_ring(a, bs, tiling),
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
    axes: gl.tuple,
    groups: Groups,
    tap_rows: Divisor,
    slices: Divisor,
) -> gl.tuple:
    """Find the dense job, and give it each warpgroup's tap and first channel."""
    job, cursor = find_job(index, cursor, sizes, schedule, tiling)
    first, last = job.first, job.last
    if sizes.matrix_tiles.value is not None:
        first, last = steps_of(job.batch, last, slices)
    first_channel, taps = group_of(job.left, sizes.n, groups, tiling.block_n)[0], ()
    for sharer in gl.static_range(tiling.block_m // tiling.rows):
        row = job.top + sharer * tiling.rows  # rows that are all past the end read real ones
        tap, channel = divide(gl.where(row < sizes.m, row, job.top), tap_rows)
        taps += (pack_tap(dilated(tap_of(tap, axes), axes), first_channel + channel),)
    at, share = (job.batch, job.top, job.left, job.bottom), (job.slot, job.others)
    return Job(*at, first, last, *share, taps), cursor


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
    axes: gl.tuple,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    pixel, full = step * tiling.block_k, ring.full.index(stage)
    window = pack_window(*window_of(pixel, axes))
    expect_tiles(full, a, tiling)
    for sharer in gl.static_range(SHARERS):
        target = ring.a.index(stage * SHARERS + sharer)
        im2col_load(a.descriptor, window, job.own[sharer], full, target, len(axes))
    for piece in gl.static_range(len(bs)):
        start = job.left + piece * tiling.widths[0]
        fetch(bs[piece], 0, start, pixel, full, ring.b[piece].index(stage))
