"""TMA's im2col mode feeds the Hopper skeleton. It walks the output pixels by itself, across lines
and images, and its zeros past the edges are the padding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright._triton.im2col import im2col_load, pack_pixel, pack_tap
from tilewright.ops._conv.kernels.arguments import Axis
from tilewright.ops._conv.kernels.window import window_of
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
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import divide


@gluon.jit
def conv_hopper(
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
    down: Axis,
    across: Axis,
    tap_steps: Divisor,
) -> None:
    run(
        "conv_hopper",
        Op(_find, (down, across), _load, (a, bs, down, across, tap_steps), multiply, (a, bs)),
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
    down: Axis,
    across: Axis,
) -> gl.tuple:
    """Find the dense job, and give it the image and the first window of each warpgroup's rows."""
    job, cursor = find_job(index, cursor, sizes, schedule, tiling)
    starts = ()
    for sharer in gl.static_range(tiling.block_m // tiling.rows):
        row = job.top + sharer * tiling.rows  # rows that are all past the end read real ones
        image, y, x = window_of(gl.where(row < sizes.m, row, job.top), down, across)
        starts += ((image, pack_pixel(y, x)),)
    at, share = (job.batch, job.top, job.left, job.bottom), (job.slot, job.others)
    return Job(*at, job.first, job.last, *share, starts), cursor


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
    down: Axis,
    across: Axis,
    tap_steps: Divisor,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    tap, block = divide(step, tap_steps)
    tap_y, tap_x = divide(tap, across.taps)
    channel = block * tiling.block_k
    place = pack_tap(tap_y * down.dilation, tap_x * across.dilation, channel)
    full = ring.full.index(stage)
    expect_tiles(full, a, tiling)
    for sharer in gl.static_range(SHARERS):
        image, pixel = job.own[sharer]
        im2col_load(a.descriptor, image, pixel, place, full, ring.a.index(stage * SHARERS + sharer))
    for piece in gl.static_range(len(bs)):
        start = job.left + piece * tiling.widths[0]
        fetch(bs[piece], tap, start, channel, full, ring.b[piece].index(stage))
