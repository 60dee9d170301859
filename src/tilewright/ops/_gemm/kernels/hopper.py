"""The Hopper kernel is persistent and warp-specialised, and is written in Gluon.

One warp feeds a ring of shared-memory stages by TMA. One to three warpgroups drain it with wgmma.
They either share each tile by rows or, in ping-pong, take turns on whole tiles, so that one's
epilogue hides behind the other's main loop. A tile's width need not be a power of two: with that
and stream-K, few problems leave SMs idle. Two programs may form a cluster, and share a tile of b.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.clusters import wait_for_peers_barriers
from tilewright._triton.gluon import prefetch_descriptor, start_roles
from tilewright.ops._gemm.kernels.arguments import (
    Epilogue,
    Exchange,
    Ring,
    Scales,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper_exchange import collect, publish
from tilewright.ops._gemm.kernels.hopper_load import load_early, produce
from tilewright.ops._gemm.kernels.hopper_promotion import (
    allocate_block_scales,
    fetch_block_scales,
    multiply_promoting,
)
from tilewright.ops._gemm.kernels.hopper_ring import UNIT, fetch, first_row, multiply, open_ring
from tilewright.ops._gemm.kernels.hopper_scaling import apply_factors, fetch_factors
from tilewright.ops._gemm.kernels.hopper_store import (
    initial_accumulators,
    store_accumulator,
    trimmed,
)
from tilewright.ops._gemm.kernels.schedule import count_jobs, find_job
from tilewright.ops._gemm.kernels.tiles import locate_in_cluster


@gluon.jit
def matmul_hopper(
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    rest: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    """`rest` is `out` again, for a tile whose last chunk is narrower than the others."""
    for index in gl.static_range(1 + len(bs) + (out is not None) + (rest is not None)):
        prefetch_descriptor("matmul_hopper", index)
    ring = open_ring(a, bs, out, tiling)
    staged = allocate_block_scales(scales, tiling)
    early = load_early(_load, (ring, staged, a, bs, sizes, scales, tiling), sizes, schedule, tiling)
    start_roles(
        (
            consume,
            ring,
            staged,
            a,
            bs,
            out,
            rest,
            sizes,
            schedule,
            scales,
            epilogue,
            exchange,
            tiling,
        ),
        (
            produce,
            _load,
            (ring, staged, a, bs, sizes, scales, tiling),
            early,
            ring,
            sizes,
            schedule,
            tiling,
        ),
        tiling.groups,
    )


@gluon.jit
def _load(
    stage: gl.tensor,
    corner: gl.tuple,
    step: gl.tensor,
    ring: Ring,
    staged: gl.tuple,
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    scales: Scales,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    UNITS: gl.constexpr = tiling.block_n // UNIT if tiling.narrowed else 1
    ROW_BYTES: gl.constexpr = tiling.block_k * a.descriptor.dtype.primitive_bitwidth // 8
    batch, top, left = corner
    k, full = step * tiling.block_k, ring.full.index(stage)
    if scales.by_block:
        fetch_block_scales(staged, stage, full, scales, sizes, 0, top, left, k, tiling)
    mbarrier.expect(full, (SHARERS * tiling.loaded_rows + tiling.block_n) * ROW_BYTES)
    turn = (step ^ gl.program_id(0)) & 1 == 0
    for piece in gl.static_range(len(bs)):
        start, target = left + piece * tiling.widths[0], ring.b[piece].index(stage * UNITS)
        fetch(bs[piece], batch, start, k, full, target, turn if tiling.cluster > 1 else None)
    for sharer in gl.static_range(SHARERS):
        row = first_row(top + sharer * tiling.rows, sizes, tiling)
        fetch(a, batch, row, k, full, ring.a.index(stage * SHARERS + sharer))


@gluon.jit
def consume(
    GROUP: gl.constexpr,
    ring: Ring,
    staged: gl.tuple,
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    rest: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    TURNS: gl.constexpr = tiling.groups // SHARERS  # 2 in ping-pong, else 1
    IS_SCALED: gl.constexpr = a.descriptor.dtype.primitive_bitwidth == 8
    if tiling.cluster > 1:
        wait_for_peers_barriers()
    position = 0  # steps that the ring has carried before this job
    for job in range(GROUP // SHARERS, count_jobs(schedule), TURNS):
        tile, first, last, slot, others = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        batch, top, left = locate_in_cluster(tile, sizes, tiling)
        top += GROUP % SHARERS * tiling.rows
        accs = initial_accumulators(a, epilogue, sizes, batch, left, first == 0, tiling)
        if IS_SCALED:
            row = first_row(top, sizes, tiling)
            factors = fetch_factors(accs, scales, epilogue, sizes, 0, row, left)
        if TURNS == 2:
            position = job * last
            mbarrier.wait(ring.turns.index(GROUP), (job // 2 + 1 - GROUP) % 2)
        if scales.promotes:
            accs = multiply_promoting(
                GROUP, accs, ring, staged, position, last - first, scales, tiling
            )
        else:
            accs = multiply(GROUP, accs, ring, position, last - first, a, bs, tiling)
        position += last - first
        pieces = trimmed(accs, tiling)

        if exchange.partials is not None and others < 0:
            publish(GROUP, pieces, slot, exchange, tiling)
        else:
            if exchange.partials is not None:
                pieces = collect(GROUP, pieces, slot, others, exchange, tiling)
            sums = apply_factors(pieces, factors, scales, epilogue) if IS_SCALED else pieces
            row = first_row(top, sizes, tiling)
            store_accumulator(
                GROUP, sums, ring.staging, out, epilogue, sizes, batch, top, row, left, tiling, rest
            )
    if out is not None:
        tma.store_wait(0)
