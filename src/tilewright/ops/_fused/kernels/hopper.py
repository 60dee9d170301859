"""This is the dense Hopper kernel, with several weights and several outputs.

Paired weights each fill half of a stage's tile. One wgmma takes the whole, so the gate costs the
main loop nothing, and a thread ends up with the same columns of both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import prefetch_descriptor, reshaped_tiles, start_roles
from tilewright.ops._fused.kernels.arguments import Finish, Inbox
from tilewright.ops._fused.kernels.finish import add_biases, has_tile
from tilewright.ops._fused.kernels.hopper_inbox import open_inbox, request
from tilewright.ops._fused.kernels.hopper_store import store_values
from tilewright.ops._gemm.kernels.arguments import Exchange, Ring, Schedule, Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.hopper_exchange import collect, publish
from tilewright.ops._gemm.kernels.hopper_ring import (
    advance,
    allocate_tiles,
    fetch,
    multiply,
    open_ring,
)
from tilewright.ops._gemm.kernels.hopper_store import indices, zero_accumulator
from tilewright.ops._gemm.kernels.schedule import count_jobs, find_job
from tilewright.ops._gemm.kernels.tiles import locate


@gluon.jit
def fused_hopper(
    a: Tiled,
    bs: gl.tuple,
    outs: gl.tuple,
    kept: gl.tuple,
    parts: gl.tuple,
    finish: Finish,
    sizes: Sizes,
    schedule: Schedule,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    """`bs` has each weight's pieces. Paired ones that need a wgmma each count as one weight's."""
    for index in gl.static_range(1 + len(bs) * len(bs[0]) + len(outs) + 2 * finish.reads_kept):
        prefetch_descriptor("fused_hopper", index)
    inbox = open_inbox(kept, finish, tiling)  # the ring's fence covers its barriers too
    if finish.is_paired and len(bs) == 2:
        ring = open_ring(a, (), outs[0], tiling)
        halves = allocate_tiles(bs[0][0].descriptor, 2 * tiling.stages)
        if bs[0][0].k_major:
            whole = reshaped_tiles(halves, tiling.stages, tiling.block_n, tiling.block_k)
        else:
            whole = reshaped_tiles(halves, tiling.stages, tiling.block_k, tiling.block_n)
        filled = Ring(ring.a, (halves,), ring.full, ring.empty, ring.turns, ring.staging)
        drained = Ring(ring.a, (whole,), ring.full, ring.empty, ring.turns, ring.staging)
    else:
        filled = open_ring(a, bs[0], outs[0], tiling)
        drained = filled
    start_roles(
        (
            _consume,
            drained,
            a,
            bs[0],
            outs,
            inbox,
            parts,
            finish,
            sizes,
            schedule,
            exchange,
            tiling,
        ),
        (_produce, filled, a, bs, parts, finish, sizes, schedule, tiling),
        tiling.groups,
    )


@gluon.jit
def _produce(
    ring: Ring,
    a: Tiled,
    bs: gl.tuple,
    parts: gl.tuple,
    finish: Finish,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    STAGE_BYTES: gl.constexpr = (SHARERS * tiling.loaded_rows + tiling.block_n) * tiling.block_k * 2
    stage, phase = 0, 1  # a fresh barrier counts as having just finished phase 1
    for job in range(count_jobs(schedule)):
        tile, first, last, _, _ = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        _, top, left = locate(tile, sizes, tiling.block_m, tiling.block_n)
        for step in range(first, last):
            k, full = step * tiling.block_k, ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(full, STAGE_BYTES)
            _fetch_weights(ring, stage, bs, parts, finish, left, k, tiling)
            for sharer in gl.static_range(SHARERS):
                row = top + sharer * tiling.rows
                fetch(a, 0, row, k, full, ring.a.index(stage * SHARERS + sharer))
            stage, phase = advance(stage, phase, tiling.stages)


@gluon.jit
def _fetch_weights(
    ring: Ring,
    stage: gl.tensor,
    bs: gl.tuple,
    parts: gl.tuple,
    finish: Finish,
    left: gl.tensor,
    k: gl.tensor,
    tiling: Tiling,
) -> None:
    full = ring.full.index(stage)
    for index in gl.static_range(finish.weights):
        if finish.is_paired:
            if len(bs) == 2:
                fetch(bs[index][0], 0, left // 2, k, full, ring.b[0].index(2 * stage + index))
            else:
                fetch(bs[0][index], 0, left // 2, k, full, ring.b[index].index(stage))
        elif finish.weights == 1 or has_tile(parts[index], left):
            for piece in gl.static_range(len(tiling.widths)):
                start = left - parts[index].start + piece * tiling.widths[0]
                fetch(bs[index][piece], 0, start, k, full, ring.b[piece].index(stage))


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    ring: Ring,
    a: Tiled,
    pieces: gl.tuple,
    outs: gl.tuple,
    inbox: Inbox,
    parts: gl.tuple,
    finish: Finish,
    sizes: Sizes,
    schedule: Schedule,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    TURNS: gl.constexpr = tiling.groups // SHARERS  # 2 in ping-pong, else 1
    position = 0  # steps that the ring has carried before this job
    for job in range(GROUP // SHARERS, count_jobs(schedule), TURNS):
        tile, first, last, slot, others = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        _, top, left = locate(tile, sizes, tiling.block_m, tiling.block_n)
        top += GROUP % SHARERS * tiling.rows
        accs = _start(a, parts, finish, left, first == 0, tiling)
        if finish.reads_kept and others >= 0:
            request(GROUP, inbox, top, 0 if finish.head_size else left, tiling)
        if TURNS == 2:
            position = job * last
            mbarrier.wait(ring.turns.index(GROUP), (job // 2 + 1 - GROUP) % 2)
        accs = multiply(GROUP, accs, ring, position, last - first, a, pieces, tiling)
        position += last - first

        if exchange.partials is not None and others < 0:
            publish(GROUP, accs, slot, exchange, tiling)
        else:
            if exchange.partials is not None:
                accs = collect(GROUP, accs, slot, others, exchange, tiling)
            at = (job // TURNS, top, left)
            store_values(GROUP, accs, inbox, ring.staging, outs, parts, finish, sizes, at, tiling)
    tma.store_wait(0)


@gluon.jit
def _start(
    a: Tiled,
    parts: gl.tuple,
    finish: Finish,
    left: gl.tensor,
    starts_tile: gl.tensor,
    tiling: Tiling,
) -> gl.tuple:
    """Starting from the biases hides their load behind the wait for the first stage."""
    accs = ()
    for piece in gl.static_range(len(tiling.widths)):
        acc = zero_accumulator(a.descriptor.dtype, tiling.rows, tiling.widths[piece])
        if tiling.bias_first:
            _, cols = indices(acc)
            across = piece * tiling.widths[0] + cols
            biased = add_biases(acc, parts, finish, left, across, tiling.block_n)
            acc = gl.where(starts_tile, biased, acc)
        accs += (acc,)
    return accs
