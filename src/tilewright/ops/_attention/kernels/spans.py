"""Finds the span of each line of a mask, in one pass over it."""

import triton
import triton.language as tl

from tilewright.ops._attention.kernels import arguments
from tilewright.ops._attention.kernels.arguments import Mask, Spans

FIRST, LAST = tl.constexpr(arguments.FIRST), tl.constexpr(arguments.LAST)
CHUNKS, KIND = tl.constexpr(arguments.CHUNKS), tl.constexpr(arguments.KIND)
SHIFT, RANGE = tl.constexpr(arguments.SHIFT), tl.constexpr(arguments.RANGE)
SCATTERED, ODD = tl.constexpr(arguments.SCATTERED), tl.constexpr(arguments.ODD)
HIDING, SHIFTING = tl.constexpr(arguments.HIDING), tl.constexpr(arguments.SHIFTING)
MINUS_INFINITY = tl.constexpr(-float("inf"))


@triton.jit
def find_spans(
    mask: Mask,
    spans: Spans,
    row_spans: Spans,
    heads: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    BY_KEY: tl.constexpr,
    LINES: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """A line has `length` places. If the lines are columns, `row_spans` has the rows' shifts."""
    tiles = tl.cdiv(lines, LINES)
    tile, head = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch, head = head // heads, head % heads
    line = tile * LINES + tl.arange(0, LINES)
    starts = lines_of(mask, batch, head, tl.minimum(line, lines - 1))[:, None]
    IS_ADDED: tl.constexpr = mask.ptr.dtype.element_ty.is_floating()
    shift = tl.zeros((LINES,), tl.float32)
    if IS_ADDED and not BY_KEY:
        shift = _shifts(mask, starts, length, PLACES)

    first = tl.full((LINES, PLACES), 0, tl.int32) + length
    last = tl.zeros((LINES, PLACES), tl.int32)
    chunks, plain, shifted = last, last, last
    for start in tl.range(0, length, PLACES, num_stages=4):
        place = (start + tl.arange(0, PLACES))[None, :]
        is_inside = place < length
        values = tl.load(starts + place.to(tl.int64) * mask.place, is_inside)
        if IS_ADDED:
            shifts = shift[:, None]
            if BY_KEY:
                shifts = shifts_of(row_spans, batch, head, tl.minimum(place, length - 1))
            is_visible = is_inside & ~is_hidden(values, shifts)
            plain += (is_visible & (values == 0)).to(tl.int32)
            shifted |= (is_visible & (shifts != 0)).to(tl.int32)
        else:
            is_visible = is_inside & (values != 0)
            plain += is_visible.to(tl.int32)
        first = tl.where(is_visible, tl.minimum(first, place), first)
        last = tl.where(is_visible, place + 1, last)
        chunks = tl.where(is_visible, chunks | (1 << (place >> spans.chunk_bits)), chunks)

    first, last = tl.min(first, 1), tl.max(last, 1)
    kind = tl.where(tl.sum(plain, 1) < last - first, SCATTERED, RANGE)
    if IS_ADDED:
        kind = tl.where(tl.max(shifted, 1) > 0, ODD, kind)
    out, is_inside = lines_of(spans, batch, head, line), line < lines
    tl.store(out + FIRST * spans.field, first, is_inside)
    tl.store(out + LAST * spans.field, last, is_inside)
    tl.store(out + CHUNKS * spans.field, tl.reduce(chunks, 1, either), is_inside)
    tl.store(out + KIND * spans.field, kind, is_inside)
    tl.store(out + SHIFT * spans.field, shift.to(tl.int32, bitcast=True), is_inside)


@triton.jit
def _shifts(mask: Mask, starts: tl.tensor, length: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    largest = tl.full((starts.shape[0], PLACES), MINUS_INFINITY, tl.float32)
    for start in range(0, length, PLACES):
        place = (start + tl.arange(0, PLACES))[None, :]
        values = tl.load(starts + place.to(tl.int64) * mask.place, place < length).to(tl.float32)
        largest = tl.where(place < length, tl.maximum(largest, values), largest)
    shift = tl.max(largest, 1)
    return tl.where((shift < SHIFTING) & (shift > MINUS_INFINITY), shift, 0.0)


@triton.jit
def either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def lines_of(table: Mask | Spans, batch: tl.tensor, head: tl.tensor, line: tl.tensor) -> tl.tensor:
    """Point at the start of some lines of a mask, or at their spans."""
    return table.ptr + batch * table.batch + head * table.head + line.to(tl.int64) * table.line


@triton.jit
def shifts_of(row_spans: Spans, batch: tl.tensor, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    bits = tl.load(lines_of(row_spans, batch, head, query) + SHIFT * row_spans.field)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def is_hidden(values: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    return values.to(tl.float32) - shifts < HIDING
