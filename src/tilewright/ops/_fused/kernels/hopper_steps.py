"""The hooks of the fused steps that only the Hopper kernel can run. `steps.py` describes them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright._triton.gluon import as_matrix, tma_load, tma_store
from tilewright.ops._fused.kernels.parts import has_tile, load_bias
from tilewright.ops._fused.kernels.rotary import is_rotated
from tilewright.ops._fused.kernels.steps import (
    HeadNorm,
    RotateNeighbours,
    StartFromPartsBias,
    TmaLoadTiles,
    TmaStoreParts,
    TmaStoreValues,
)
from tilewright.ops._gemm.kernels.arguments import Tiling
from tilewright.ops._gemm.kernels.hopper_accumulators import indices
from tilewright.ops._gemm.kernels.hopper_ring import allocate_barriers, allocate_tiles
from tilewright.ops._gemm.kernels.hopper_steps import staged
from tilewright.ops._gemm.kernels.norm import norm_factor
from tilewright.ops._gemm.kernels.steps import Chunk, Tile
from tilewright.ops._gemm.kernels.tiles import addresses


@gluon.jit
def start_from_bias(step: StartFromPartsBias, accs: gl.tuple, tile: Tile) -> gl.tuple:
    started = ()
    for piece in gl.static_range(len(accs)):
        across = piece * accs[0].shape[1] + indices(accs[piece])[1]
        bias = load_bias(step, tile.left, across, tile.tiling.block_n)
        started += (accs[piece] + gl.where(tile.job.first == 0, bias, 0.0),)
    return started


@gluon.jit
def allocate_inbox(step: TmaLoadTiles, tiling: Tiling) -> gl.tuple:
    """Give each warpgroup a chunk of each source, and a barrier."""
    full = allocate_barriers(tiling.groups)
    for group in gl.static_range(tiling.groups):
        mbarrier.init(full.index(group), count=1)
    return allocate_tiles(step.sources[0], 2 * tiling.groups), full


@gluon.jit
def request_first(step: TmaLoadTiles, inbox: gl.tuple, accs: gl.tuple, tile: Tile) -> gl.tuple:
    if tile.job.others >= 0:  # or else another job finishes this tile
        _request(step, inbox, 0, tile)
    return inbox


@gluon.jit
def receive(
    step: TmaLoadTiles, inbox: gl.tuple, values: gl.tuple, tile: Tile, chunk: Chunk
) -> gl.tuple:
    tiles, full = inbox
    mbarrier.wait(full.index(tile.group), (tile.earlier * chunk.total + chunk.place) % 2)
    for index in gl.static_range(2):
        arrived = as_matrix(tiles.index(2 * tile.group + index), False)
        values += (arrived.load(values[0].type.layout).to(gl.float32),)
    hopper.fence_async_shared()
    tl.debug_barrier()  # all have read this chunk, so the next may take its place
    if chunk.place + 1 < chunk.total:
        _request(step, inbox, (chunk.place + 1) * tile.tiling.chunk, tile)
    return values


@gluon.jit
def _request(step: TmaLoadTiles, inbox: gl.tuple, ACROSS: gl.constexpr, tile: Tile) -> None:
    tiles, full = inbox[0], inbox[1].index(tile.group)
    col = ACROSS % step.period if step.period else tile.left + ACROSS
    mbarrier.expect(full, 2 * step.sources[0].block_type.nbytes)
    for index in gl.static_range(2):
        tma_load(step.sources[index], [0, tile.top, col], full, tiles.index(2 * tile.group + index))


@gluon.jit
def normalise_heads(step: HeadNorm, held: gl.tensor, chunks: gl.tuple, tile: Tile) -> gl.tuple:
    """The chunks make up whole heads. Those of V stay as they are."""
    WIDTH: gl.constexpr = tile.tiling.chunk
    EACH: gl.constexpr = step.head_size // WIDTH
    has_norm, cols, normed = is_rotated(step.k_part, tile), indices(chunks[0][0])[1], ()
    for first in gl.static_range(0, len(chunks), EACH):
        squares = chunks[first][0] * chunks[first][0]
        for index in gl.static_range(1, EACH):
            squares += chunks[first + index][0] * chunks[first + index][0]
        scale = tl.rsqrt(tl.sum(squares, 1)[:, None] / step.head_size + step.eps)
        scale = tl.where(has_norm, scale, 1.0)
        for index in gl.static_range(EACH):
            of_q = addresses(step.weights[0], 0, 0, index * WIDTH + cols)
            of_k = addresses(step.weights[1], 0, 0, index * WIDTH + cols)
            places = tl.where(tile.left < step.k_part.start, of_q, of_k)
            weight = tl.load(places, has_norm, 0.0 if step.adds_one else 1.0)
            normed += ((chunks[first + index][0] * scale * norm_factor(weight, step.adds_one),),)
    return normed


@gluon.jit
def rotate_neighbours(
    step: RotateNeighbours, held: gl.tensor, values: gl.tuple, tile: Tile, chunk: Chunk
) -> gl.tuple:
    """A thread holds both columns of a pair, so nothing moves between threads."""
    own, cos, sin = values
    if chunk.place * own.shape[1] % step.head_size < step.rotary_size:
        even, odd = gl.split(own.reshape([own.shape[0], own.shape[1] // 2, 2]))
        crossed = gl.join(-odd, even).reshape(own.shape)
        crossed = gl.convert_layout(crossed, own.type.layout, assert_trivial=True)
        own = tl.where(is_rotated(step.k_part, tile), own * cos + crossed * sin, own)
    return (own,)


@gluon.jit
def store_values(
    step: TmaStoreValues,
    staging: gl.shared_memory_descriptor,
    values: gl.tuple,
    tile: Tile,
    chunk: Chunk,
) -> gl.tuple:
    rounded = ()
    for index in gl.static_range(len(values)):
        rounded += (values[index].to(chunk.dtype),)
    for index in gl.static_range(len(values)):
        buffer = staged(rounded[index], staging, chunk.place * len(values) + index, tile)
        tma_store(step.outs[index], [step.halves[index], tile.top, chunk.left], buffer)
    return values


@gluon.jit
def store_parts(
    step: TmaStoreParts,
    staging: gl.shared_memory_descriptor,
    values: gl.tuple,
    tile: Tile,
    chunk: Chunk,
) -> gl.tuple:
    buffer = staged(values[0].to(chunk.dtype), staging, chunk.place, tile)
    for index in gl.static_range(len(step.outs)):
        if has_tile(step.parts[index], tile.left):
            place = [0, tile.top, chunk.left - step.parts[index].start]
            tma_store(step.outs[index], place, buffer)
    return values
