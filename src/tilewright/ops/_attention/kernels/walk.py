"""A program owns a tile of a mask's lines, and walks along them through the blocks that they see.

The forward pass and the queries' gradient own rows, and walk through keys. The gradients of the
keys and values own columns, and walk through queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.ops._attention.kernels import arguments
from tilewright.ops._attention.kernels.arguments import Heads, Mask, Sizes, Spans
from tilewright.ops._attention.kernels.spans import (
    CHUNKS,
    FIRST,
    KIND,
    LAST,
    MINUS_INFINITY,
    ODD,
    RANGE,
    is_hidden,
    lines_of,
    shifts_of,
)

CHUNK_COUNT = tl.constexpr(arguments.CHUNK_COUNT)
NOTHING, CAUSAL = tl.constexpr(arguments.NOTHING), tl.constexpr(arguments.CAUSAL)
MASKED = tl.constexpr(arguments.MASKED)
# A walk has three legs, each with its own loop. The inner blocks are visible to every line, the
# edges are cut by the spans, and only scattered blocks read the mask. With a branch in one loop
# instead, Triton 3.6 computes the softmax three times, and ptxas waits after every wgmma.
INNER, EDGES, SCATTERED_BLOCKS, LEGS = (tl.constexpr(number) for number in range(4))
FEWEST_INNER_BLOCKS = tl.constexpr(3)  # that repay the filling of another pipeline
LOG2_E = tl.constexpr(1.4426950408889634)


class Lines(NamedTuple):
    """Some lines of one sequence, each with its span."""

    batch: Any
    head: Any
    line: Any
    first: Any
    last: Any
    chunks: Any
    kind: Any


class Reach(NamedTuple):
    """What some line of a tile sees, and from `shared_first` to `shared_last` what all do."""

    first: Any
    last: Any
    shared_first: Any
    shared_last: Any
    chunks: Any
    kind: Any


class Walk(NamedTuple):
    """Where a tile's blocks start, and how many each leg has."""

    start: Any
    inner_start: Any
    inner_end: Any
    inner: Any
    edges: Any
    scattered: Any


@triton.constexpr_function
def block_of(leg: int, block: int) -> int:
    """Reading the mask takes registers, and a kernel's occupancy is that of its worst loop."""
    return min(block, 32) if leg == SCATTERED_BLOCKS else block


@triton.jit
def find_tile(program: tl.tensor, sizes: Sizes) -> tl.tuple:
    """Give a program's sequence, key head and tile. A section's first tiles come first."""
    first_head = program // (sizes.section * sizes.tiles) * sizes.section
    width = tl.minimum(sizes.section, sizes.all_key_heads - first_head)
    place = program - first_head * sizes.tiles
    head = first_head + place % width
    return head // sizes.key_heads, head % sizes.key_heads, place // width


@triton.jit
def rows_of(sizes: Sizes, key_head: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Give each row's head and query, and whether it exists. Those that do not repeat the last.

    The heads that share a key head take turns, so that a decoding step reads each key once.
    """
    rows = sizes.queries * sizes.group
    inside = tl.minimum(row, rows - 1)
    return key_head * sizes.group + inside % sizes.group, inside // sizes.group, row < rows


@triton.jit
def load_lines(spans: Spans, batch: tl.tensor, head: tl.tensor, line: tl.tensor) -> Lines:
    fields = lines_of(spans, batch, head, line)
    first, last = tl.load(fields + FIRST * spans.field), tl.load(fields + LAST * spans.field)
    chunks, kind = tl.load(fields + CHUNKS * spans.field), tl.load(fields + KIND * spans.field)
    return Lines(batch, head, line, first, last, chunks, kind)


@triton.jit
def is_done(lines: Lines, length: tl.tensor, DONE: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    """Whether the kernel that ran before has every one of these lines right."""
    if DONE == MASKED:
        is_right = lines.kind != ODD
        if not BY_KEY:
            is_right &= lines.last > 0
    else:
        first, last = 0, length
        if DONE == CAUSAL:
            if BY_KEY:
                first = lines.line
            else:
                last = lines.line + 1
        is_right = (lines.kind == RANGE) & (lines.first == first) & (lines.last == last)
    return tl.min(is_right.to(tl.int32)) > 0


@triton.jit
def reach_of(lines: Lines) -> Reach:
    each = (lines.first, lines.last, lines.first, lines.last, lines.chunks, lines.kind)
    first, last, shared_first, shared_last, chunks, kind = tl.reduce(each, 0, _joined)
    return Reach(first, last, shared_first, shared_last, chunks, kind)


@triton.jit
def _joined(
    first: tl.tensor,
    last: tl.tensor,
    shared_first: tl.tensor,
    shared_last: tl.tensor,
    chunks: tl.tensor,
    kind: tl.tensor,
    other_first: tl.tensor,
    other_last: tl.tensor,
    other_shared_first: tl.tensor,
    other_shared_last: tl.tensor,
    other_chunks: tl.tensor,
    other_kind: tl.tensor,
) -> tl.tuple:
    return (
        tl.minimum(first, other_first),
        tl.maximum(last, other_last),
        tl.maximum(shared_first, other_shared_first),
        tl.minimum(shared_last, other_shared_last),
        chunks | other_chunks,
        kind | other_kind,
    )


@triton.jit
def blocks_of(reach: Reach, BLOCK: tl.constexpr) -> tl.tuple:
    """Give the first block that a tile reaches, and how many follow, hidden ones included."""
    first = reach.first // BLOCK
    return first, tl.maximum(tl.cdiv(reach.last, BLOCK) - first, 0)


@triton.jit
def plan_walk(
    reach: Reach, spans: Spans, first: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr
) -> Walk:
    """Share some blocks out among the legs. A tile has either the last leg, or the other two."""
    start, end = first * BLOCK, (first + blocks) * BLOCK
    inner_start = tl.maximum(tl.cdiv(reach.shared_first, BLOCK) * BLOCK, start)
    inner = (tl.minimum(reach.shared_last, end) - inner_start) // BLOCK
    is_range = reach.kind == RANGE
    inner = tl.where(is_range & (inner >= FEWEST_INNER_BLOCKS), inner, 0)
    edges, scattered = tl.where(is_range, blocks - inner, 0), 0
    if not is_range:
        chunk = tl.arange(0, CHUNK_COUNT)
        places = tl.minimum((chunk + 1) << spans.chunk_bits, end)
        places -= tl.maximum(chunk << spans.chunk_bits, start)
        scattered = tl.sum(tl.maximum(places, 0) * (reach.chunks >> chunk & 1)) // block_of(
            SCATTERED_BLOCKS, BLOCK
        )
    return Walk(start, inner_start, inner_start + inner * BLOCK, inner, edges, scattered)


@triton.jit
def start_leg(walk: Walk, reach: Reach, spans: Spans, LEG: tl.constexpr) -> tl.tuple:
    """Give the start of a leg's first block, and the number of its blocks."""
    if LEG == INNER:
        start, steps = walk.inner_start, walk.inner
    elif LEG == EDGES:
        start, steps = walk.start, walk.edges
    else:
        start, steps = walk.start, walk.scattered
    return next_block(start, walk, reach, spans, LEG), steps


@triton.jit
def next_block(
    start: tl.tensor, walk: Walk, reach: Reach, spans: Spans, LEG: tl.constexpr
) -> tl.tensor:
    """Give the start of a leg's first block from `start` on."""
    if LEG == EDGES:
        start = tl.where(start == walk.inner_start, walk.inner_end, start)
    elif LEG == SCATTERED_BLOCKS:
        chunk = tl.minimum(start >> spans.chunk_bits, CHUNK_COUNT - 1)
        ahead = reach.chunks >> chunk
        # As a float, the lowest set bit has its position in the exponent.
        hidden = ((ahead & -ahead).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
        start = tl.where(hidden > 0, (chunk + hidden) << spans.chunk_bits, start)
    return start


@triton.jit
def masked_scores(
    tile: tl.tensor,
    block: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    lines: Lines,
    mask: Mask,
    row_spans: Spans,
    scale: tl.tensor,
    LEG: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """Multiply a tile by a block, and apply the mask. The scores are not scaled yet."""
    offset = tl.arange(0, block.shape[0])[None, :]
    if LEG == INNER:
        scores = tl.dot(tile, block.T)
    elif LEG == EDGES:
        first, last = (lines.first - start)[:, None], (lines.last - start)[:, None]
        is_visible = (offset >= first) & (offset < last)
        scores = tl.where(is_visible, tl.dot(tile, block.T), MINUS_INFINITY)
    else:
        # After the product, these loads would give the softmax their own layout.
        place, starts = start + offset, lines_of(mask, lines.batch, lines.head, lines.line)
        pointers = starts[:, None] + place.to(tl.int64) * mask.place
        if mask.ptr.dtype.element_ty.is_floating():
            values = tl.load(pointers, place < length, MINUS_INFINITY).to(tl.float32)
            if BY_KEY:
                query = tl.minimum(place, length - 1)
                shifts = shifts_of(row_spans, lines.batch, lines.head, query)
            else:
                shifts = shifts_of(row_spans, lines.batch, lines.head, lines.line)[:, None]
            # The sum is rounded before the shift, as in PyTorch: `finfo.min` swallows a score.
            scores = (tl.dot(tile, block.T) * scale + values - shifts) * (1 / scale)
            scores = tl.where(is_hidden(values, shifts), MINUS_INFINITY, scores)
        else:
            is_visible = tl.load(pointers, place < length, 0) != 0
            scores = tl.where(is_visible, tl.dot(tile, block.T), MINUS_INFINITY)
    return scores


@triton.jit
def load_block(
    heads: Heads,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    LEG: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a leg's block of one head, with zeros past `length`."""
    if heads.descriptor is not None and LEG != SCATTERED_BLOCKS:
        block = heads.descriptor.load([batch, head, start, 0]).reshape(BLOCK, heads.block_width)
    else:
        token = tl.arange(0, block_of(LEG, BLOCK))[:, None]
        column = tl.arange(0, heads.block_width)[None, :]
        first = heads.ptr + batch * heads.batch + head * heads.head
        first += start.to(tl.int64) * heads.token
        is_inside = (token < length - start) & (column < heads.width)
        block = tl.load(first + (token * heads.token + column), is_inside, 0.0)
    return block


@triton.jit
def load_tile(heads: Heads, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    pointers, is_inside = _tile(heads, batch, head, token)
    return tl.load(pointers, is_inside, 0.0)


@triton.jit
def store_tile(
    heads: Heads,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    exists: tl.tensor,
    tile: tl.tensor,
) -> None:
    pointers, is_inside = _tile(heads, batch, head, token)
    tl.store(pointers, tile.to(heads.ptr.dtype.element_ty), is_inside & exists[:, None])


@triton.jit
def _tile(heads: Heads, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tuple:
    starts = heads.ptr + batch * heads.batch + head * heads.head + token.to(tl.int64) * heads.token
    column = tl.arange(0, heads.block_width)[None, :]
    return starts[:, None] + column, column < heads.width


@triton.jit
def place_of_row(sizes: Sizes, batch: tl.tensor, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    """Give a row's place in a contiguous tensor of [batch, heads, queries]."""
    return (batch.to(tl.int64) * sizes.key_heads * sizes.group + head) * sizes.queries + query
