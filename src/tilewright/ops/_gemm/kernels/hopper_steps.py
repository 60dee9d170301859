"""The hooks of the steps that only the Hopper kernel can run. `steps.py` describes them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright._triton.gluon import as_matrix, tma_store
from tilewright.ops._gemm.kernels.arguments import Matrix, Tiling
from tilewright.ops._gemm.kernels.hopper_accumulators import cut, indices
from tilewright.ops._gemm.kernels.hopper_ring import allocate_tiles
from tilewright.ops._gemm.kernels.steps import (
    Chunk,
    ColumnVector,
    Cut,
    PointerStore,
    RowVector,
    StartFromBias,
    Tile,
    TmaStore,
)
from tilewright.ops._gemm.kernels.tiles import addresses, load_addend


@gluon.jit
def start_from_bias(step: StartFromBias, accs: gl.tuple, tile: Tile) -> gl.tuple:
    """Of the jobs that share a tile, only the one with the start of K has the bias."""
    started = ()
    for piece in gl.static_range(len(accs)):
        rows, cols = indices(accs[piece])
        cols = tile.left + piece * accs[0].shape[1] + cols
        bias = load_addend(step.bias, tile, tile.batch, rows, cols)
        started += (gl.where(tile.job.first == 0, bias, accs[piece]),)
    return started


@gluon.jit
def fetch_row_vector(step: RowVector, held: gl.tensor, accs: gl.tuple, tile: Tile) -> gl.tuple:
    vectors = ()
    for piece in gl.static_range(len(accs)):
        rows = indices(accs[piece])[0]
        if step.row_of is not None:
            rows = step.row_of(rows)
        vectors += (_fetch(step.vector, step.vector.row, tile.first_row + rows, tile.m, tile),)
    return vectors


@gluon.jit
def fetch_column_vector(
    step: ColumnVector, held: gl.tensor, accs: gl.tuple, tile: Tile
) -> gl.tuple:
    """Each column is in one thread only, which leaves the registers to the main loop."""
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    vectors = ()
    for piece in gl.static_range(len(accs)):
        cols = tile.left + piece * accs[0].shape[1] + gl.arange(0, accs[piece].shape[1], SPREAD)
        vectors += (_fetch(step.vector, step.vector.col, cols, tile.n, tile),)
    return vectors


@gluon.jit
def _fetch(
    vector: Matrix, stride: gl.tensor, places: gl.tensor, extent: gl.tensor, tile: Tile
) -> gl.tensor:
    """The type is left alone, since converting it would wait for the load."""
    start = vector.ptr if vector.batch is None else vector.ptr + tile.batch * vector.batch
    if stride is None:
        return gl.load(start)
    else:
        return gl.load(start + places * stride, mask=places < extent)


@gluon.jit
def apply_vector(step: RowVector, vectors: gl.tuple, chunks: gl.tuple, tile: Tile) -> gl.tuple:
    """The chunks must still be the accumulators for which the vectors were fetched."""
    results = ()
    for piece in gl.static_range(len(vectors)):
        acc, vector = chunks[piece][0], vectors[piece]
        if vector.dtype.is_floating():
            vector = vector.to(gl.float32)
        if len(vector.shape) == 1:
            vector = gl.convert_layout(vector, gl.SliceLayout(0, acc.type.layout))[None, :]
        results += ((acc + vector if step.adds else acc * vector,),)
    return results


@gluon.jit
def cut_into_chunks(step: Cut, held: gl.tensor, pieces: gl.tuple, tile: Tile) -> gl.tuple:
    chunks = ()
    for piece in gl.static_range(len(pieces)):
        parts = cut(pieces[piece][0], tile.tiling.chunk)
        for index in gl.static_range(len(parts)):
            chunks += ((parts[index],),)
    return chunks


@gluon.jit
def allocate_staging(step: TmaStore, tiling: Tiling) -> gl.shared_memory_descriptor:
    return allocate_tiles(step.outs[0], tiling.groups * tiling.buffers)


@gluon.jit
def wait_for_stores(step: TmaStore) -> None:
    tma.store_wait(0)


@gluon.jit
def corner_of(tile: Tile) -> gl.tuple:
    return tile.batch, tile.top


@gluon.jit
def store_by_tma(
    step: TmaStore, staging: gl.shared_memory_descriptor, values: gl.tuple, tile: Tile, chunk: Chunk
) -> gl.tuple:
    buffer = staged(values[0].to(chunk.dtype), staging, chunk.place, tile)
    batch, row = step.locate(tile)
    place = (batch, chunk.left, row) if tile.tiling.column_major else (batch, row, chunk.left)
    tma_store(step.outs[len(step.outs) - 1 if chunk.place == chunk.total - 1 else 0], place, buffer)
    return values


@gluon.jit
def staged(
    value: gl.tensor, staging: gl.shared_memory_descriptor, EARLIER: gl.constexpr, tile: Tile
) -> gl.shared_memory_descriptor:
    """Put a value in the warpgroup's next buffer. The tile has had EARLIER ones."""
    BUFFERS: gl.constexpr = tile.tiling.buffers
    buffer = staging.index(tile.group * BUFFERS + EARLIER % BUFFERS)
    # The last tile's stores are long done, and may have ended on any buffer.
    if EARLIER == 0:
        tma.store_wait(0)
    elif EARLIER >= BUFFERS:
        tma.store_wait(BUFFERS - 1)
    tl.debug_barrier()
    as_matrix(buffer, tile.tiling.column_major).store(value)
    hopper.fence_async_shared()
    tl.debug_barrier()
    return buffer


@gluon.jit
def store_by_pointer(
    step: PointerStore, held: gl.tensor, values: gl.tuple, tile: Tile, chunk: Chunk
) -> gl.tuple:
    result = coalesced(values[0].to(chunk.dtype), tile.tiling)
    rows, cols = indices(result)
    rows += tile.first_row
    cols += chunk.left
    ours = (rows >= tile.top) & (rows < tile.m) & (cols < tile.n)
    gl.store(addresses(step.out, tile.batch, rows, cols), result, mask=ours)
    return values


@gluon.jit
def coalesced(tile: gl.tensor, tiling: Tiling) -> gl.tensor:
    if tiling.column_major:
        VECTOR: gl.constexpr = min(tiling.vector, tile.numel // 128)
        LANES: gl.constexpr = min(32, tile.shape[0] // VECTOR)
        LAYOUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [LANES, 32 // LANES], [1, 4], [0, 1])
    else:
        LANES: gl.constexpr = min(32, tile.shape[1] // tiling.vector)
        LAYOUT: gl.constexpr = gl.BlockedLayout(
            [1, tiling.vector], [32 // LANES, LANES], [4, 1], [1, 0]
        )
    return gl.convert_layout(tile, LAYOUT)
