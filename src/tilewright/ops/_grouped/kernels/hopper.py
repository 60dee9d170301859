"""This kernel uses the dense Hopper kernel's ring and stores, on tiles that the routing gives.

TMA clips a box only at a tensor's edges, and a group may end anywhere. So it is shown windows, each
a box high and one row after the last, and a short box hangs over the edge of one.

A store starts some way into the window that ends with the group, so its descriptor begins before
the tensor. A load may not: it faults if its descriptor's first address is unmapped. It starts above
the window that begins with its rows, and gets its zeros first, which a sum along K cannot tell.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import prefetch_descriptor, start_roles
from tilewright.ops._gemm.kernels.arguments import Epilogue, Ring, Scales, Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.hopper_promotion import (
    allocate_block_scales,
    fetch_block_scales,
    multiply_promoting,
)
from tilewright.ops._gemm.kernels.hopper_ring import advance, fetch, multiply, open_ring
from tilewright.ops._gemm.kernels.hopper_scaling import apply_factors, fetch_factors
from tilewright.ops._gemm.kernels.hopper_store import (
    indices,
    initial_accumulators,
    store_accumulator,
)
from tilewright.ops._grouped.kernels.routing import Job, Routing, find_job, first_cursor


@gluon.jit
def grouped_hopper(
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    sizes: Sizes,
    routing: Routing,
    scales: Scales,
    epilogue: Epilogue,
    tiling: Tiling,
) -> None:
    for index in gl.static_range(2 + len(bs)):
        prefetch_descriptor("grouped_hopper", index)
    ring = open_ring(a, bs, out, tiling)
    staged = allocate_block_scales(scales, tiling)
    start_roles(
        (_consume, ring, staged, a, bs, out, sizes, routing, scales, epilogue, tiling),
        (_produce, ring, staged, a, bs, sizes, routing, scales, tiling),
        tiling.groups,
    )


@gluon.jit
def _store_window(start: gl.tensor, end: gl.tensor, ROWS: gl.constexpr) -> gl.tuple:
    """These are the first two coordinates of the box that holds rows `start` to at most `end`."""
    rows = gl.minimum(end - start, ROWS)
    return start + rows, ROWS - rows


@gluon.jit
def _produce(
    ring: Ring,
    staged: gl.tuple,
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    routing: Routing,
    scales: Scales,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    ROW_BYTES: gl.constexpr = tiling.block_k * a.descriptor.dtype.primitive_bitwidth // 8
    stage, phase, cursor = 0, 1, first_cursor()
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        job, cursor = find_job(tile, cursor, sizes, routing, tiling.block_m, tiling.block_n)
        for start in range(job.k_start, job.k_end, tiling.block_k):
            batch, k = job.group, start
            if routing.along_k:
                batch, k = start, gl.minimum(job.k_end - start - tiling.block_k, 0)
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            if scales.by_block:
                fetch_block_scales(
                    staged, stage, full, scales, sizes, batch, job.top, job.left, k, tiling
                )
            mbarrier.expect(full, (tiling.block_m + tiling.block_n) * ROW_BYTES)
            for piece in gl.static_range(len(bs)):
                left = job.left + piece * tiling.widths[0]
                fetch(bs[piece], batch, left, k, full, ring.b[piece].index(stage))
            for sharer in gl.static_range(SHARERS):
                top = job.top + sharer * tiling.rows
                fetch(a, batch, top, k, full, ring.a.index(stage * SHARERS + sharer))
            stage, phase = advance(stage, phase, tiling.stages)


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    ring: Ring,
    staged: gl.tuple,
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    sizes: Sizes,
    routing: Routing,
    scales: Scales,
    epilogue: Epilogue,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    TURNS: gl.constexpr = tiling.groups // SHARERS  # 2 in ping-pong, else 1
    IS_SCALED: gl.constexpr = a.descriptor.dtype.primitive_bitwidth == 8
    position, turn, cursor = 0, 0, first_cursor()
    for tile in range(gl.program_id(0), sizes.tiles, gl.num_programs(0)):
        job, cursor = find_job(tile, cursor, sizes, routing, tiling.block_m, tiling.block_n)
        steps = gl.cdiv(job.k_end - job.k_start, tiling.block_k)
        top = job.top + GROUP % SHARERS * tiling.rows
        if turn % TURNS == GROUP // SHARERS:
            accs = initial_accumulators(a, epilogue, sizes, 0, job.left, True, tiling)
            if IS_SCALED:  # the rows past the last group have no weights
                group = gl.minimum(job.group, routing.groups - 1)
                factors = fetch_factors(accs, scales, epilogue, sizes, group, top, job.left)
            if TURNS == 2:
                mbarrier.wait(ring.turns.index(GROUP), (turn // 2 + 1 - GROUP) % 2)
            if steps > 0:
                if scales.promotes:
                    accs = multiply_promoting(
                        GROUP, accs, ring, staged, position, steps, scales, tiling
                    )
                else:
                    accs = multiply(GROUP, accs, ring, position, steps, a, bs, tiling)
            elif TURNS == 2:
                tl.debug_barrier()  # one thread passes the turn on, so all must have seen it come
                mbarrier.arrive(ring.turns.index(1 - GROUP))
            if top < job.bottom:
                sums = _scaled(accs, factors, steps, scales, epilogue) if IS_SCALED else accs
                _store(GROUP, sums, ring, out, job, top, sizes, routing, epilogue, tiling)
        position += steps
        turn += 1
    tma.store_wait(0)


@gluon.jit
def _scaled(
    accs: gl.tuple, factors: gl.tuple, steps: gl.tensor, scales: Scales, epilogue: Epilogue
) -> gl.tuple:
    """The scales of rows past the last group may hold anything."""
    sums, kept = apply_factors(accs, factors, scales, epilogue), ()
    for piece in gl.static_range(len(sums)):
        kept += (sums[piece] if scales.by_block else gl.where(steps > 0, sums[piece], 0),)
    return kept


@gluon.jit
def _store(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    out: tma.tensor_descriptor,
    job: Job,
    top: gl.tensor,
    sizes: Sizes,
    routing: Routing,
    epilogue: Epilogue,
    tiling: Tiling,
) -> None:
    batch, row = job.group, top
    if routing.row_groups is not None:
        kept = ()
        for piece in gl.static_range(len(accs)):
            rows = top + indices(accs[piece])[0]
            is_real = gl.load(routing.row_groups + rows, mask=rows < sizes.m) == job.group
            kept += (gl.where(is_real, accs[piece], 0.0),)
        batch, accs = 0, kept
    elif not routing.along_k:
        batch, row = _store_window(top, job.bottom, tiling.rows)
    store_accumulator(
        GROUP, accs, ring.staging, out, epilogue, sizes, batch, row, top, job.left, tiling
    )
