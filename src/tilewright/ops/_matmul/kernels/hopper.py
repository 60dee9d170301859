"""A persistent, warp-specialised kernel for Hopper, in Gluon.

One warp feeds a ring of shared-memory stages by TMA. One to three warpgroups drain it with wgmma.
They either share each tile by rows or, in ping-pong, take turns on whole tiles, so that one's
epilogue hides behind the other's main loop. A tile may be two powers of two wide (192 = 128 + 64):
with that and stream-K, few problems leave SMs idle.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import prefetch_descriptor, tma_load
from tilewright.ops._matmul.kernels.arguments import (
    Epilogue,
    Exchange,
    Ring,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._matmul.kernels.hopper_exchange import collect, publish
from tilewright.ops._matmul.kernels.hopper_store import (
    allocate_staging,
    initial_accumulator,
    store_accumulator,
)
from tilewright.ops._matmul.kernels.schedule import count_jobs, find_job
from tilewright.ops._matmul.kernels.tiles import locate


@gluon.jit
def matmul_hopper(
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    for index in gl.static_range(1 + len(bs) + (out is not None)):
        prefetch_descriptor("matmul_hopper", index)
    b_tiles = ()
    for piece in gl.static_range(len(bs)):
        b_tiles += (_allocate_tiles(bs[piece], tiling.stages),)
    ring = Ring(
        _allocate_tiles(a, tiling.stages * SHARERS),
        b_tiles,
        _allocate_barriers(tiling.stages),
        _allocate_barriers(tiling.stages),
        _allocate_barriers(2),
        allocate_staging(out, tiling),
    )
    for stage in gl.static_range(tiling.stages):
        mbarrier.init(ring.filled.index(stage), count=1)
        mbarrier.init(ring.drained.index(stage), count=SHARERS)
        if stage < 2 and tiling.groups > SHARERS:
            mbarrier.init(ring.turns.index(stage), count=1)
    hopper.fence_async_shared()

    # The lists give the warps, and the registers a thread, of each role after the first. Arguments
    # are spelled out because Triton 3.6 loses constants from a tuple that is named or passed on.
    if tiling.groups == 1:
        gl.warp_specialize(
            [
                (_consume, (0, ring, a, bs, out, sizes, schedule, epilogue, exchange, tiling)),
                (_produce, (ring, a, bs, sizes, schedule, tiling)),
            ],
            [1],
            [40],
        )
    elif tiling.groups == 2:
        gl.warp_specialize(
            [
                (_consume, (0, ring, a, bs, out, sizes, schedule, epilogue, exchange, tiling)),
                (_consume, (1, ring, a, bs, out, sizes, schedule, epilogue, exchange, tiling)),
                (_produce, (ring, a, bs, sizes, schedule, tiling)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (0, ring, a, bs, out, sizes, schedule, epilogue, exchange, tiling)),
                (_consume, (1, ring, a, bs, out, sizes, schedule, epilogue, exchange, tiling)),
                (_consume, (2, ring, a, bs, out, sizes, schedule, epilogue, exchange, tiling)),
                (_produce, (ring, a, bs, sizes, schedule, tiling)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _allocate_tiles(operand: Tiled, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = operand.descriptor.block_shape
    return gl.allocate_shared_memory(
        operand.descriptor.dtype, [COUNT, 1, SHAPE[1], SHAPE[2]], operand.descriptor.layout
    )


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _first_row(top: gl.tensor, sizes: Sizes, tiling: Tiling) -> gl.tensor:
    """TMA is slow at filling rows past the end, so a ragged tile may slide up to avoid them."""
    if tiling.slide:
        top = gl.minimum(top, sizes.m - tiling.rows)
    return top


@gluon.jit
def _produce(
    ring: Ring,
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    ITEM_BYTES: gl.constexpr = a.descriptor.dtype.primitive_bitwidth // 8
    STAGE_ROWS: gl.constexpr = SHARERS * tiling.loaded_rows + tiling.block_n
    STAGE_BYTES: gl.constexpr = STAGE_ROWS * tiling.block_k * ITEM_BYTES
    stage, phase = 0, 1  # a fresh barrier counts as having just finished phase 1
    for job in range(count_jobs(schedule)):
        tile, first, last, _, _ = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        batch, top, left = locate(tile, sizes, tiling.block_m, tiling.block_n)
        for step in range(first, last):
            k = step * tiling.block_k
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.drained.index(stage), phase)
            mbarrier.expect(filled, STAGE_BYTES)
            for piece in gl.static_range(len(bs)):
                start = left + piece * tiling.widths[0]
                _fetch(bs[piece], batch, start, k, filled, ring.b[piece].index(stage))
            for sharer in gl.static_range(SHARERS):
                row = _first_row(top + sharer * tiling.rows, sizes, tiling)
                _fetch(a, batch, row, k, filled, ring.a.index(stage * SHARERS + sharer))
            stage, phase = _advance(stage, phase, tiling.stages)


@gluon.jit
def _fetch(
    operand: Tiled,
    batch: gl.tensor,
    start: gl.tensor,
    k: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    if not operand.batched:
        batch = 0
    if operand.k_major:
        tma_load(operand.descriptor, [batch, start, k], barrier, tile)
    else:
        tma_load(operand.descriptor, [batch, k, start], barrier, tile)


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    ring: Ring,
    a: Tiled,
    bs: gl.tuple,
    out: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    TURNS: gl.constexpr = tiling.groups // SHARERS  # 2 in ping-pong, else 1
    position = 0  # steps that the ring has carried before this job
    for job in range(GROUP // SHARERS, count_jobs(schedule), TURNS):
        tile, first, last, slot, others = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        batch, top, left = locate(tile, sizes, tiling.block_m, tiling.block_n)
        top += GROUP % SHARERS * tiling.rows
        accs = ()
        for piece in gl.static_range(len(bs)):
            acc = initial_accumulator(a, epilogue, sizes, batch, left, first == 0, tiling, piece)
            accs += (acc,)
        if TURNS == 2:
            position = job * last
            mbarrier.wait(ring.turns.index(GROUP), (job // 2 + 1 - GROUP) % 2)
        accs = _multiply(GROUP, accs, ring, position, last - first, a, bs, tiling)
        position += last - first

        if exchange.partials is not None and others < 0:
            publish(GROUP, accs, slot, exchange, tiling)
        else:
            if exchange.partials is not None:
                accs = collect(GROUP, accs, slot, others, exchange, tiling)
            row = _first_row(top, sizes, tiling)
            store_accumulator(
                GROUP, accs, ring.staging, out, epilogue, sizes, batch, top, row, left, tiling
            )
    if out is not None:
        tma.store_wait(0)


@gluon.jit
def _multiply(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    a: Tiled,
    bs: gl.tuple,
    tiling: Tiling,
) -> gl.tuple:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    stage, phase = position % tiling.stages, position // tiling.stages % 2
    previous = 0  # not `stage`: Triton would miss that the loop changes it
    for step in range(steps):
        mbarrier.wait(ring.filled.index(stage), phase)
        a_tile = _as_matrix(ring.a.index(stage * SHARERS + GROUP % SHARERS), not a.k_major)
        issued = ()
        for piece in gl.static_range(len(bs)):
            b_tile = _as_matrix(ring.b[piece].index(stage), bs[piece].k_major)
            issued += (hopper.warpgroup_mma(a_tile, b_tile, accs[piece], is_async=True),)
        # This step stays in flight; the one before it is done, so its stage can be refilled.
        accs = _wait(issued, len(bs))
        mbarrier.arrive(ring.drained.index(previous), pred=step > 0)
        previous = stage
        stage, phase = _advance(stage, phase, tiling.stages)
    if tiling.groups > SHARERS:
        mbarrier.arrive(ring.turns.index(1 - GROUP))
    accs = _wait(accs, 0)
    mbarrier.arrive(ring.drained.index(previous))
    return accs


@gluon.jit
def _as_matrix(
    tile: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr
) -> gl.shared_memory_descriptor:
    matrix = tile.reshape([tile.shape[1], tile.shape[2]])
    if TRANSPOSE:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def _wait(accs: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(IN_FLIGHT, deps=accs),)
    else:
        first, second = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=accs)
        return first, second
