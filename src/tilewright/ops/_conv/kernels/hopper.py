"""TMA's im2col mode feeds the dense Hopper kernel. It walks the output pixels by itself, across
lines and images, and its zeros past the edges are the padding.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import prefetch_descriptor, start_roles
from tilewright._triton.im2col import im2col_load, pack_pixel, pack_tap
from tilewright.ops._conv.kernels.arguments import Axis
from tilewright.ops._conv.kernels.window import window_of
from tilewright.ops._gemm.kernels.arguments import (
    Divisor,
    Epilogue,
    Exchange,
    Ring,
    Scales,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper import consume
from tilewright.ops._gemm.kernels.hopper_ring import advance, fetch, open_ring
from tilewright.ops._gemm.kernels.schedule import count_jobs, find_job
from tilewright.ops._gemm.kernels.tiles import divide, locate


@gluon.jit
def conv_hopper(
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
    down: Axis,
    across: Axis,
    tap_steps: Divisor,
) -> None:
    for index in gl.static_range(1 + len(bs) + (out is not None)):
        prefetch_descriptor("conv_hopper", index)
    ring = open_ring(a, bs, out, tiling)
    start_roles(
        (consume, ring, 0, a, bs, out, None, sizes, schedule, scales, epilogue, exchange, tiling),
        (_produce, ring, a, bs, sizes, schedule, tiling, down, across, tap_steps),
        tiling.groups,
    )


@gluon.jit
def _produce(
    ring: Ring,
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
    down: Axis,
    across: Axis,
    tap_steps: Divisor,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    ROW_BYTES: gl.constexpr = tiling.block_k * a.descriptor.dtype.primitive_bitwidth // 8
    stage, phase = 0, 1
    for job in range(count_jobs(schedule)):
        tile, first, last, _, _ = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        _, top, left = locate(tile, sizes, tiling.block_m, tiling.block_n)
        starts = ()
        for sharer in gl.static_range(SHARERS):
            row = top + sharer * tiling.rows  # rows that are all past the end read real ones
            image, y, x = window_of(gl.where(row < sizes.m, row, top), down, across)
            starts += ((image, pack_pixel(y, x)),)
        for step in range(first, last):
            tap, block = divide(step, tap_steps)
            tap_y, tap_x = divide(tap, across.taps)
            channel = block * tiling.block_k
            place = pack_tap(tap_y * down.dilation, tap_x * across.dilation, channel)
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, (tiling.block_m + tiling.block_n) * ROW_BYTES)
            for sharer in gl.static_range(SHARERS):
                target = ring.a.index(stage * SHARERS + sharer)
                im2col_load(a.descriptor, starts[sharer][0], starts[sharer][1], place, full, target)
            for piece in gl.static_range(len(bs)):
                start = left + piece * tiling.widths[0]
                fetch(bs[piece], tap, start, channel, full, ring.b[piece].index(stage))
            stage, phase = advance(stage, phase, tiling.stages)
