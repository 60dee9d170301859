"""The skeleton of every Hopper kernel: persistent, warp-specialised, and written in Gluon.

One warp, the producer, fills a ring of shared-memory stages by TMA. One to four warpgroups, the
consumers, empty it by wgmma. They either share each tile by rows or, in ping-pong, take turns on
whole tiles, so that one's epilogue hides behind the other's main loop. A job is a tile and a range
of its steps along K. An op says how to find a job, how to load a step, and how to multiply.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright._triton.clusters import wait_for_peers_barriers
from tilewright._triton.gluon import keep_constants, prefetch_descriptor, start_roles
from tilewright.ops._gemm.kernels.arguments import Exchange, Ring, Schedule, Sizes, Tiling
from tilewright.ops._gemm.kernels.epilogue import has, run_on_chunk, run_on_tile
from tilewright.ops._gemm.kernels.hopper_accumulators import indices, trimmed, zero_accumulators
from tilewright.ops._gemm.kernels.hopper_exchange import collect, publish
from tilewright.ops._gemm.kernels.hopper_ring import advance, first_row, open_ring, pass_turn
from tilewright.ops._gemm.kernels.schedule import count_jobs
from tilewright.ops._gemm.kernels.steps import Chunk, Epilogue, Tile

EARLY_STEPS = gl.constexpr(2)  # more would only hold the other warps up


class Op(NamedTuple):
    """An op's three functions, each with the operands that follow its fixed arguments."""

    find: Any  # (index, cursor, sizes, schedule, tiling, ...) -> Job, cursor
    find_with: Any
    load: Any  # (ring, stage, job, step, sizes, tiling, ...), which sets what `full` expects
    load_with: Any
    multiply: Any  # (GROUP, accs, ring, position, steps, tiling, ...) -> accs
    multiply_with: Any
    cursor: Any = 0  # what `find` starts from, if it goes on from job to job
    is_ragged: Any = False  # jobs differ in their steps, may have none, and end at their `bottom`


@gluon.jit
def run(
    KERNEL: gl.constexpr,
    op: Op,
    tiles: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    """Run a kernel of this name. `tiles` are the ring's of a, and those of b."""
    keep_constants(op)
    for index in gl.static_range(len(tiling.descriptors)):
        prefetch_descriptor(KERNEL, tiling.descriptors[index])
    held = _allocate_for_steps(epilogue, tiling)
    ring = open_ring(tiles[0], tiles[1], tiling)  # whose fence covers the steps' barriers too
    early = _load_early(op, ring, sizes, schedule, tiling)
    start_roles(
        (_consume, op, ring, held, sizes, schedule, epilogue, exchange, tiling),
        (_produce, op, early, ring, sizes, schedule, tiling),
        tiling.groups,
    )


@gluon.jit
def _load_early(op: Op, ring: Ring, sizes: Sizes, schedule: Schedule, tiling: Tiling) -> gl.tensor:
    """Load some steps, and count them. Giving the warps their roles takes half a microsecond."""
    keep_constants(op)
    if tiling.cluster > 1:
        return gl.to_tensor(0)  # the peer's barriers may not be ready
    else:
        job, _ = op.find(0, op.cursor, sizes, schedule, tiling, *op.find_with)
        count = gl.minimum(job.last - job.first, EARLY_STEPS)
        for stage in range(count):
            op.load(ring, stage, job, job.first + stage, sizes, tiling, *op.load_with)
        return count


@gluon.jit
def _produce(
    op: Op, early: gl.tensor, ring: Ring, sizes: Sizes, schedule: Schedule, tiling: Tiling
) -> None:
    keep_constants(op)
    if tiling.cluster > 1:
        wait_for_peers_barriers()
    # A fresh barrier counts as having just finished phase 1.
    stage, phase = advance(early - 1, 1, tiling.stages)
    cursor = op.cursor
    for index in range(count_jobs(schedule)):
        job, cursor = op.find(index, cursor, sizes, schedule, tiling, *op.find_with)
        for step in range(job.first + gl.where(index == 0, early, 0), job.last):
            mbarrier.wait(ring.empty.index(stage), phase)
            op.load(ring, stage, job, step, sizes, tiling, *op.load_with)
            stage, phase = advance(stage, phase, tiling.stages)
    if tiling.cluster > 1:  # a program must outlive its peer's last arrival at its barriers
        for _ in range(tiling.stages):
            mbarrier.wait(ring.empty.index(stage), phase)
            stage, phase = advance(stage, phase, tiling.stages)


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    op: Op,
    ring: Ring,
    held: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    TURNS: gl.constexpr = tiling.groups // SHARERS  # 2 in ping-pong, else 1
    # The other warpgroup's jobs can be skipped only if their steps are known without finding them.
    STRIDE: gl.constexpr = 1 if op.is_ragged else TURNS
    keep_constants(op)
    if tiling.cluster > 1:
        wait_for_peers_barriers()
    position, cursor = 0, op.cursor  # the steps that the ring has carried before this job
    for index in range(GROUP // SHARERS % STRIDE, count_jobs(schedule), STRIDE):
        job, cursor = op.find(index, cursor, sizes, schedule, tiling, *op.find_with)
        if STRIDE == 2:
            position = index * job.last
        if STRIDE == TURNS or index % TURNS == GROUP // SHARERS:
            top = job.top + GROUP % SHARERS * tiling.rows
            row, earlier = first_row(top, sizes, tiling), index // TURNS
            _do_job(
                Tile(sizes.m, sizes.n, job.batch, job.left, job, top, row, earlier, tiling, GROUP),
                op,
                ring,
                position,
                held,
                epilogue,
                exchange,
            )
        position += job.last - job.first
    for index in gl.static_range(epilogue.count):
        if has(epilogue.hooks[index], "close"):
            epilogue.steps[index].close(epilogue.steps[index])


@gluon.jit
def _do_job(
    tile: Tile,
    op: Op,
    ring: Ring,
    position: gl.tensor,
    held: gl.tuple,
    epilogue: Epilogue,
    exchange: Exchange,
) -> None:
    GROUP: gl.constexpr = tile.group
    TAKES_TURNS: gl.constexpr = tile.tiling.groups * tile.tiling.rows > tile.tiling.block_m
    keep_constants(op)
    job = tile.job
    accs, held = _begin_steps(zero_accumulators(ring.b[0].dtype, tile.tiling), held, epilogue, tile)
    if TAKES_TURNS:
        mbarrier.wait(ring.turns.index(GROUP), (tile.earlier + 1 - GROUP) % 2)
    steps = job.last - job.first
    if not op.is_ragged or steps > 0:
        accs = op.multiply(GROUP, accs, ring, position, steps, tile.tiling, *op.multiply_with)
    elif TAKES_TURNS:
        tl.debug_barrier()  # one thread passes the turn on, so all must have seen it come
        pass_turn(GROUP, ring, tile.tiling)
    pieces = trimmed(accs, tile.tiling)

    if exchange.partials is not None and job.others < 0:
        publish(GROUP, pieces, job.slot, exchange, tile.tiling)
    elif not op.is_ragged or tile.top < job.bottom:
        if exchange.partials is not None:
            pieces = collect(GROUP, pieces, job.slot, job.others, exchange, tile.tiling)
        _finish_steps(pieces, held, epilogue, tile)


@gluon.jit
def _allocate_for_steps(epilogue: Epilogue, tiling: Tiling) -> gl.tuple:
    held = ()
    for index in gl.static_range(epilogue.count):
        if has(epilogue.hooks[index], "allocate"):
            held += (epilogue.steps[index].allocate(epilogue.steps[index], tiling),)
        else:
            held += (0,)
    return held


@gluon.jit
def _begin_steps(accs: gl.tuple, held: gl.tuple, epilogue: Epilogue, tile: Tile) -> gl.tuple:
    fetched = ()
    for index in gl.static_range(epilogue.count):
        own = held[index]
        if has(epilogue.hooks[index], "initialise"):
            accs = epilogue.steps[index].initialise(epilogue.steps[index], accs, tile)
        if has(epilogue.hooks[index], "prefetch"):
            own = epilogue.steps[index].prefetch(epilogue.steps[index], own, accs, tile)
        fetched += (own,)
    return accs, fetched


@gluon.jit
def _finish_steps(pieces: gl.tuple, held: gl.tuple, epilogue: Epilogue, tile: Tile) -> None:
    chunks = ()
    for piece in gl.static_range(len(pieces)):
        chunks += ((pieces[piece],),)
    chunks = run_on_tile(chunks, held, epilogue, tile)
    for index in gl.static_range(len(chunks)):
        left = tile.left + index * tile.tiling.chunk
        rows, cols = indices(chunks[index][0])
        _, held = run_on_chunk(
            chunks[index],
            held,
            epilogue,
            tile,
            Chunk(tile.first_row + rows, left + cols, left, index, len(chunks), epilogue.dtype),
        )
