"""These take the fused Hopper kernel's accumulators to its outputs, a chunk at a time."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright._triton.gluon import tma_store
from tilewright.ops._fused.kernels.arguments import Finish, Inbox
from tilewright.ops._fused.kernels.finish import (
    finished,
    has_tile,
    merge_statistics,
    row_statistics,
    store_statistics,
)
from tilewright.ops._fused.kernels.hopper_inbox import receive, request
from tilewright.ops._fused.kernels.rotary import normalised_heads, rotated_chunk
from tilewright.ops._gemm.kernels.arguments import Sizes, Tiling
from tilewright.ops._gemm.kernels.hopper_store import cut, indices


@gluon.jit
def store_values(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    inbox: Inbox,
    staging: gl.shared_memory_descriptor,
    outs: gl.tuple,
    parts: gl.tuple,
    finish: Finish,
    sizes: Sizes,
    at: gl.tuple,
    tiling: Tiling,
) -> None:
    """`at` counts this warpgroup's earlier tiles, and has this one's first row and column."""
    earlier, top, left = at
    chunks = ()
    for piece in gl.static_range(len(accs)):
        chunks += cut(accs[piece], tiling.chunk)
    COUNT: gl.constexpr = len(chunks) // (2 if finish.is_paired else 1)
    rows, cols = indices(chunks[0])  # type: ignore[misc]
    if finish.head_size and parts[0].head_norm.ptr is not None:
        chunks = normalised_heads(chunks, parts, finish, left, cols)
    found = ()
    for index in gl.static_range(COUNT):
        start, sums = (left // 2 if finish.is_paired else left) + index * tiling.chunk, ()
        for half in gl.static_range(len(chunks) // COUNT):
            sums += (chunks[half * COUNT + index],)
        if finish.reads_kept:
            kept = receive(GROUP, inbox, earlier * COUNT + index, chunks[index])
            if index + 1 < COUNT:
                after = (index + 1) * tiling.chunk
                after = after % finish.head_size if finish.head_size else left + after
                request(GROUP, inbox, top, after, tiling)
            if finish.head_size:
                sums = (rotated_chunk(chunks, index, kept, parts, finish, left),)
            else:
                sums += kept
        values = finished(finish, sums, outs[0].dtype)
        for place in gl.static_range(len(values)):
            buffer = _staged(GROUP, index * len(values) + place, values[place], staging, tiling)
            if finish.is_paired or finish.weights == 1:
                tma_store(outs[place], [finish.halves[place], top, start], buffer)
            else:
                for part in gl.static_range(finish.weights):
                    if has_tile(parts[part], left):
                        tma_store(outs[part], [0, top, start - parts[part].start], buffer)
        if finish.maxima.ptr is not None:
            latest = row_statistics(values[0], start + cols < sizes.n)
            found = latest if index == 0 else merge_statistics(found, latest)
    if finish.maxima.ptr is not None:
        tile = left // tiling.block_n
        store_statistics(finish.maxima, finish.totals, found, top + rows, tile, sizes.m)


@gluon.jit
def _staged(
    GROUP: gl.constexpr,
    TURN: gl.constexpr,
    value: gl.tensor,
    staging: gl.shared_memory_descriptor,
    tiling: Tiling,
) -> gl.shared_memory_descriptor:
    buffer = staging.index(GROUP * tiling.buffers + TURN % tiling.buffers)
    # The last tile's stores are long done, and may have ended on any buffer.
    if TURN == 0:
        tma.store_wait(0)
    elif tiling.buffers <= TURN:
        tma.store_wait(tiling.buffers - 1)
    tl.debug_barrier()
    buffer.reshape([tiling.rows, tiling.chunk]).store(value)
    hopper.fence_async_shared()
    tl.debug_barrier()
    return buffer
