"""The backward pass: one kernel for the queries' gradient, and then one for the other two.

Each recomputes the weights. One kernel for all three would need atomics, whose bits vary.
"""

import triton
import triton.language as tl

from tilewright.ops._attention.kernels import arguments
from tilewright.ops._attention.kernels.arguments import Heads, Mask, Sizes, Spans
from tilewright.ops._attention.kernels.walk import (
    LEGS,
    LOG2_E,
    NOTHING,
    Lines,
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

QUERY_UNIT = tl.constexpr(arguments.QUERY_UNIT)


@triton.jit
def _padded_queries(sizes: Sizes) -> tl.tensor:
    return tl.cdiv(sizes.queries, QUERY_UNIT) * QUERY_UNIT


@triton.jit
def _statistics_of(
    statistics: tl.tensor, sizes: Sizes, batch: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Point at a head's log sums to base 2, and then the means of its weights' gradients.

    Both are padded to whole blocks, so that they load with no mask.
    """
    heads = sizes.key_heads * sizes.group
    return statistics + (batch.to(tl.int64) * heads + head) * (2 * _padded_queries(sizes))


@triton.jit
def query_gradient(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    grad: Heads,
    grad_q: Heads,
    log_sums: tl.tensor,
    statistics: tl.tensor,
    mask: Mask,
    spans: Spans,
    sizes: Sizes,
    scale: tl.tensor,
    DONE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """It also leaves the `statistics` that the next kernel needs of every row."""
    batch, key_head, tile = find_tile(tl.program_id(0), sizes)
    first_row = (sizes.tiles - 1 - tile) * TILE
    row = first_row + tl.arange(0, TILE)
    head, query, exists = rows_of(sizes, key_head, row)
    lines = load_lines(spans, batch, head, query)
    grads, place = load_tile(grad, batch, head, query), place_of_row(sizes, batch, head, query)
    mean = tl.sum(grads.to(tl.float32) * load_tile(out, batch, head, query).to(tl.float32), 1)
    log_sum, padded = tl.load(log_sums + place) * LOG2_E, row // sizes.group
    own = (
        _statistics_of(statistics, sizes, batch, key_head * sizes.group + row % sizes.group)
        + padded
    )
    tl.store(own, log_sum, padded < _padded_queries(sizes))
    tl.store(own + _padded_queries(sizes), mean, padded < _padded_queries(sizes))
    if first_row >= sizes.queries * sizes.group:
        return
    if DONE != NOTHING:  # noqa: SIM102  (the first is decided at compile time)
        if is_done(lines, sizes.keys, DONE, False):
            return
    queries = load_tile(q, batch, head, query)
    reach = reach_of(lines)
    first, blocks = blocks_of(reach, BLOCK)
    walk = plan_walk(reach, spans, first, blocks, BLOCK)

    sums = tl.zeros((TILE, q.block_width), tl.float32)
    for LEG in tl.static_range(LEGS):
        start, steps = start_leg(walk, reach, spans, LEG)
        for _step in range(steps):
            keys = load_block(k, batch, key_head, start, sizes.keys, LEG, BLOCK)
            values = load_block(v, batch, key_head, start, sizes.keys, LEG, BLOCK)
            grad_weights = tl.dot(grads, values.T)
            scores = masked_scores(
                queries, keys, start, sizes.keys, lines, mask, spans, scale, LEG, False
            )
            weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None])
            sums = tl.dot((weights * (grad_weights - mean[:, None])).to(keys.dtype), keys, sums)
            start = next_block(start + block_of(LEG, BLOCK), walk, reach, spans, LEG)
    store_tile(grad_q, batch, head, query, exists, sums * scale)


@triton.jit
def key_and_value_gradients(
    q: Heads,
    k: Heads,
    v: Heads,
    grad: Heads,
    grad_k: Heads,
    grad_v: Heads,
    statistics: tl.tensor,
    mask: Mask,
    spans: Spans,
    row_spans: Spans,
    sizes: Sizes,
    scale: tl.tensor,
    DONE: tl.constexpr,
    APART: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With APART, each gradient has programs of its own, as wide heads leave no room for both.

    The query heads of a group must have one mask.
    """
    program = tl.program_id(0) // 2 if APART else tl.program_id(0)
    batch, key_head, tile = find_tile(program, sizes)
    key = tile * TILE + tl.arange(0, TILE)
    lines = load_lines(spans, batch, key_head, tl.minimum(key, sizes.keys - 1))
    if DONE != NOTHING:  # noqa: SIM102
        if is_done(lines, sizes.queries, DONE, True):
            return
    exists = key < sizes.keys
    # Triton 3.6 would lose the constants of these groups if they were put into one tuple.
    if not APART:
        _sum_over_queries(
            q, k, v, grad, grad_k, grad_v, statistics, mask, spans, row_spans, sizes, scale,
            lines, exists, True, True, BLOCK,
        )  # fmt: skip
    elif tl.program_id(0) % 2 == 0:
        _sum_over_queries(
            q, k, v, grad, grad_k, grad_v, statistics, mask, spans, row_spans, sizes, scale,
            lines, exists, True, False, BLOCK,
        )  # fmt: skip
    else:
        _sum_over_queries(
            q, k, v, grad, grad_k, grad_v, statistics, mask, spans, row_spans, sizes, scale,
            lines, exists, False, True, BLOCK,
        )  # fmt: skip


@triton.jit
def _sum_over_queries(
    q: Heads,
    k: Heads,
    v: Heads,
    grad: Heads,
    grad_k: Heads,
    grad_v: Heads,
    statistics: tl.tensor,
    mask: Mask,
    spans: Spans,
    row_spans: Spans,
    sizes: Sizes,
    scale: tl.tensor,
    lines: Lines,
    exists: tl.tensor,
    FOR_KEYS: tl.constexpr,
    FOR_VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch, key_head, key = lines.batch, lines.head, lines.line
    keys, values = load_tile(k, batch, key_head, key), load_tile(v, batch, key_head, key)
    reach = reach_of(lines)
    first, blocks = blocks_of(reach, BLOCK)
    walk = plan_walk(reach, spans, first, blocks, BLOCK)

    key_sums, value_sums = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    first_head = key_head * sizes.group
    head = first_head
    for LEG in tl.static_range(LEGS):
        start, steps = start_leg(walk, reach, spans, LEG)
        for _step in range(steps * sizes.group):
            queries = load_block(q, batch, head, start, sizes.queries, LEG, BLOCK)
            grads = load_block(grad, batch, head, start, sizes.queries, LEG, BLOCK)
            own = _statistics_of(statistics, sizes, batch, head) + tl.multiple_of(start, 16)
            offset = tl.arange(0, block_of(LEG, BLOCK))
            log_sum, mean = tl.load(own + offset), tl.load(own + _padded_queries(sizes) + offset)
            grad_weights = tl.dot(values, grads.T)
            scores = masked_scores(
                keys, queries, start, sizes.queries, lines, mask, row_spans, scale, LEG, True
            )
            weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[None, :])
            if FOR_VALUES:
                value_sums = tl.dot(weights.to(grads.dtype), grads, value_sums)
            if FOR_KEYS:
                grad_scores = weights * (grad_weights - mean[None, :])
                key_sums = tl.dot(grad_scores.to(queries.dtype), queries, key_sums)
            is_last_head = head - first_head == sizes.group - 1
            head = tl.where(is_last_head, first_head, head + 1)
            start = tl.where(
                is_last_head,
                next_block(start + block_of(LEG, BLOCK), walk, reach, spans, LEG),
                start,
            )
    if FOR_KEYS:
        store_tile(grad_k, batch, key_head, key, exists, key_sums * scale)
    if FOR_VALUES:
        store_tile(grad_v, batch, key_head, key, exists, value_sums)
