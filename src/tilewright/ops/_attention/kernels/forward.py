"""The forward pass. With few queries, several programs share out the keys that a tile sees."""

import triton
import triton.language as tl

from tilewright.ops._attention.kernels.arguments import Heads, Mask, Sizes, Spans, Split
from tilewright.ops._attention.kernels.walk import (
    LEGS,
    LOG2_E,
    NOTHING,
    block_of,
    blocks_of,
    find_tile,
    is_done,
    load_block,
    load_lines,
    load_tile,
    masked_scores,
    next_block,
    place_of_row,
    plan_walk,
    reach_of,
    rows_of,
    start_leg,
    store_tile,
)

LOWEST = tl.constexpr(-1e30)  # a row's largest score so far: with -inf, a difference would be NaN


@triton.jit
def attend(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    log_sums: tl.tensor,
    mask: Mask,
    spans: Spans,
    sizes: Sizes,
    split: Split,
    scale: tl.tensor,
    DONE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`log_sums` gets the logarithm of the sum that each row's softmax divides by."""
    program, part = tl.program_id(0), 0
    if split.parts is not None:
        programs = sizes.all_key_heads * sizes.tiles
        program, part = program % programs, program // programs
    batch, key_head, tile = find_tile(program, sizes)
    first_row = (sizes.tiles - 1 - tile) * TILE  # under a causal mask, the last see the most
    head, query, _ = rows_of(sizes, key_head, first_row + tl.arange(0, TILE))
    lines = load_lines(spans, batch, head, query)
    if DONE != NOTHING:  # noqa: SIM102  (the first is decided at compile time)
        if is_done(lines, sizes.keys, DONE, False):
            return
    queries = load_tile(q, batch, head, query)
    reach = reach_of(lines)
    first, blocks = blocks_of(reach, BLOCK)
    if split.parts is not None:
        share = tl.where(blocks * BLOCK > split.least, tl.cdiv(blocks, split.parts), blocks)
        parts = tl.maximum(tl.cdiv(blocks, tl.maximum(share, 1)), 1)
        if part >= parts:
            return
        first, blocks = first + part * share, tl.minimum(share, blocks - part * share)
    walk = plan_walk(reach, spans, first, blocks, BLOCK)

    peak = tl.full((TILE,), LOWEST, tl.float32)  # in units of log 2
    total = tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, v.block_width), tl.float32)
    for LEG in tl.static_range(LEGS):
        start, steps = start_leg(walk, reach, spans, LEG)
        for _step in range(steps):
            keys = load_block(k, batch, key_head, start, sizes.keys, LEG, BLOCK)
            scores = masked_scores(
                queries, keys, start, sizes.keys, lines, mask, spans, scale, LEG, False
            )
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            values = load_block(v, batch, key_head, start, sizes.keys, LEG, BLOCK)
            sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
            start = next_block(start + block_of(LEG, BLOCK), walk, reach, spans, LEG)

    if split.parts is not None:  # noqa: SIM102
        if parts > 1:
            if _hand_in(split, program, part, sums, peak, total) == parts - 1:
                merged = _merge(split, program, parts, v.block_width)
                _finish(out, log_sums, sizes, batch, key_head, first_row, *merged)
            return
    _finish(out, log_sums, sizes, batch, key_head, first_row, sums, peak, total)


@triton.jit
def _finish(
    out: Heads,
    log_sums: tl.tensor,
    sizes: Sizes,
    batch: tl.tensor,
    key_head: tl.tensor,
    first_row: tl.tensor,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> None:
    """Store some rows. One that sees nothing gets zeros."""
    head, query, exists = rows_of(sizes, key_head, first_row + tl.arange(0, sums.shape[0]))
    peak, total = tl.where(total == 0, 0.0, peak), tl.where(total == 0, 1.0, total)
    store_tile(out, batch, head, query, exists, sums * (1 / total)[:, None])
    place = place_of_row(sizes, batch, head, query)
    tl.store(log_sums + place, (peak + tl.log2(total)) * (1 / LOG2_E), exists)


@triton.jit
def _partials(
    split: Split, program: tl.tensor, part: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Point at rows of partial results. Each has its sums, its peak, its total, and padding."""
    return split.partials + ((program * split.parts + part) * split.rows + row) * (WIDTH + 4)


@triton.jit
def _hand_in(
    split: Split,
    program: tl.tensor,
    part: tl.tensor,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """Store a part's results, and count the parts that have come before it."""
    WIDTH: tl.constexpr = sums.shape[1]
    row = tl.arange(0, sums.shape[0])
    starts, is_used = _partials(split, program, part, row, WIDTH), row < split.rows
    tl.store(starts[:, None] + tl.arange(0, WIDTH)[None, :], sums, is_used[:, None])
    tl.store(starts + WIDTH, peak, is_used)
    tl.store(starts + WIDTH + 1, total, is_used)
    tl.debug_barrier()  # one thread signals for all, so all must have stored
    return tl.atomic_add(split.counters + program, 1, sem="acq_rel")


@triton.jit
def _merge(split: Split, program: tl.tensor, parts: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Add the parts up in their own order, so that the bits are the same whichever came last."""
    tl.store(split.counters + program, 0)
    peak = tl.full((split.rows,), LOWEST, tl.float32)
    total = tl.zeros((split.rows,), tl.float32)
    sums = tl.zeros((split.rows, WIDTH), tl.float32)
    for first in range(0, parts, split.gather):
        part = first + tl.arange(0, split.gather)[:, None]
        starts = _partials(split, program, part, tl.arange(0, split.rows)[None, :], WIDTH)
        columns, exists = starts[:, :, None] + tl.arange(0, WIDTH)[None, None, :], part < parts
        each_sums = tl.load(columns, exists[:, :, None], 0.0, cache_modifier=".cg")
        peaks = tl.load(starts + WIDTH, exists, LOWEST, cache_modifier=".cg")
        totals = tl.load(starts + WIDTH + 1, exists, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        weights, decay = tl.exp2(peaks - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(totals * weights, 0)
        sums = sums * decay[:, None] + tl.sum(each_sums * weights[:, :, None], 0)
    return sums, peak, total
