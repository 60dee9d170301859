"""TMA's im2col mode feeds the Hopper skeleton. It walks the output pixels by itself, across lines
and images, and its zeros past the edges are the padding.

All phases of a transposed convolution share one walk, and reach their own taps by offsets from it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright._triton.im2col import im2col_load, pack_tap, pack_window
from tilewright.ops._conv.kernels.arguments import Groups, PhaseStore
from tilewright.ops._conv.kernels.phases import count_taps, enter_phase, pixel_of, weights_tap
from tilewright.ops._conv.kernels.window import group_of, tap_of, window_of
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
from tilewright.ops._gemm.kernels.hopper_accumulators import indices
from tilewright.ops._gemm.kernels.hopper_ring import allocate_ring, fetch, multiply
from tilewright.ops._gemm.kernels.hopper_skeleton import Op, run
from tilewright.ops._gemm.kernels.hopper_steps import coalesced
from tilewright.ops._gemm.kernels.schedule import find_job
from tilewright.ops._gemm.kernels.steps import Chunk, Epilogue, Tile
from tilewright.ops._gemm.kernels.tiles import addresses, divide


@gluon.jit
def conv_hopper(
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
    axes: gl.tuple,
    phases: gl.tuple,
    groups: Groups,
    tap_steps: Divisor,
) -> None:
    run(
        "conv_hopper",
        Op(
            _find,
            (axes, phases, groups, tap_steps),
            _load,
            (a, bs, axes, phases, tap_steps),
            multiply,
            (a, bs),
            is_ragged=sizes.matrix_tiles.value is not None,
        ),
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
    phases: gl.tuple,
    groups: Groups,
    tap_steps: Divisor,
) -> gl.tuple:
    """Find the dense job. Add the first window of each warpgroup, the phase and the group."""
    job, cursor = find_job(index, cursor, sizes, schedule, tiling)
    windows = ()
    for sharer in gl.static_range(tiling.block_m // tiling.rows):
        row = job.top + sharer * tiling.rows  # rows that are all past the end read real ones
        windows += (pack_window(*window_of(gl.where(row < sizes.m, row, job.top), axes)),)
    own_axes, last_tap = enter_phase(job.batch, axes, phases)
    last = job.last if sizes.matrix_tiles.value is None else count_taps(own_axes) * tap_steps.value
    first_channel, _, _, own_left = group_of(job.left, sizes.n, groups, tiling.block_n)
    at, share = (job.batch, job.top, job.left, job.bottom), (job.slot, job.others)
    own = (windows, own_axes, last_tap, first_channel, own_left)
    return Job(*at, job.first, last, *share, own), cursor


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
    phases: gl.tuple,
    tap_steps: Divisor,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    windows, own_axes, last_tap, first_channel, own_left = job.own
    index, block = divide(step, tap_steps)
    tap, channel, offsets = tap_of(index, own_axes), block * tiling.block_k, ()
    for axis in gl.static_range(len(axes)):
        offsets += (
            tap[axis] * axes[axis].dilation + (axes[axis].padding - own_axes[axis].padding),
        )
    place = pack_tap(offsets, first_channel + channel)
    full = ring.full.index(stage)
    expect_tiles(full, a, tiling)
    for sharer in gl.static_range(SHARERS):
        target = ring.a.index(stage * SHARERS + sharer)
        im2col_load(a.descriptor, windows[sharer], place, full, target, len(axes))

    left = job.left
    if len(phases) > 0:  # the weights have all the channels, and one group's filters
        left, channel, index = own_left, first_channel + channel, 0
        stored = weights_tap(tap, last_tap, phases)
        for axis in gl.static_range(len(axes)):
            index = index * phases[axis].all_taps + stored[axis]
    for piece in gl.static_range(len(bs)):
        start = left + piece * tiling.widths[0]
        fetch(bs[piece], index, start, channel, full, ring.b[piece].index(stage))


@gluon.jit
def store_phase(
    step: PhaseStore, held: gl.tensor, values: gl.tuple, tile: Tile, chunk: Chunk
) -> gl.tuple:
    result = coalesced(values[0].to(chunk.dtype), tile.tiling)
    rows, cols = indices(result)
    rows += tile.top
    cols += chunk.left
    pixels, is_real = pixel_of(rows, tile.batch, step.axes, step.phases)
    inside = is_real & (rows < tile.m) & (cols < tile.n)
    gl.store(addresses(step.out, 0, pixels, cols), result, mask=inside)
    return values
