"""Turns attention's problems and configs into launches."""

from math import prod

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._core.launch import (
    Descriptor,
    Float,
    Int,
    Launch,
    Plan,
    Pointer,
    Scratch,
)
from tilewright._core.problem import VECTOR_BYTES, View
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._attention.kernels.arguments import (
    CHUNK_COUNT,
    FIELDS,
    NOTHING,
    QUERY_UNIT,
    SMALLEST_CHUNK,
    UNSPLIT,
    Heads,
    Mask,
    Sizes,
    Spans,
    Split,
)
from tilewright.ops._attention.problem import (
    Attention,
    Gradients,
    MaskSpans,
    dense_like,
    spans_shape,
)
from tilewright.ops._attention.space import ITEM_BYTES, Config, block_width

KERNELS = f"{__package__}.kernels"
UNIT = VECTOR_BYTES // ITEM_BYTES  # which divides every stride of q, k and v but the last

# The slots of each op. The backward pass has those of the forward, and more.
Q, K, V, MASK, SPANS, OUT, LOG_SUMS = range(7)
FORWARD_SCALE, PARTIALS, COUNTERS = range(7, 10)
GRAD, KEY_SPANS, GRAD_Q, GRAD_K, GRAD_V, BACKWARD_SCALE, STATISTICS = range(7, 14)
GIVEN_MASK, ROW_SPANS, FOUND_SPANS = range(3)

L2_SHARE = 1 / 3  # for what a section's programs walk through
MOST_PARTS = 64
LEAST_SPLIT_BYTES = 96 * 1024  # one SM reads so much in the time that merging the parts takes
GATHERED_VALUES = 8192
# The lines and places that a program reads at once to find spans, and its warps.
ROWS, COLUMNS, ONE_LINE = (8, 256, 4), (16, 128, 4), (1, 4096, 8)


def forward(problem: Attention, config: Config, device: Device, done: int = NOTHING) -> Plan:
    sizes = _sizes(problem, device, problem.queries * problem.group, config.tile)
    programs = sizes.all_key_heads.value * sizes.tiles.value
    parts = min(config.waves * device.sm_count // programs, MOST_PARTS)
    split, scratch = UNSPLIT, None
    if parts > 1:  # whatever the length, so that a longer cache needs no new kernel
        parts = min(parts, cdiv(problem.keys, config.block))
        rows = min(power_of_two(problem.queries * problem.group), config.tile)
        width = block_width(problem.v.shape[3])
        least = LEAST_SPLIT_BYTES // (2 * width * ITEM_BYTES)
        gather = min(max(GATHERED_VALUES // (rows * width), 1), 16)
        places = Pointer(PARTIALS, "fp32"), Pointer(COUNTERS, "i32")
        split = Split(Int(parts), Int(least), *places, rows, gather)
        scratch = Scratch("fp32", programs * parts * rows * (width + 4))
    args = {
        "q": _heads(Q, problem.q),
        "k": _heads(K, problem.k, config),
        "v": _heads(V, problem.v, config),
        "out": _heads(OUT, problem.out),
        "log_sums": Pointer(LOG_SUMS, "fp32"),
        "mask": _mask(MASK, problem.mask, by_key=False),
        "spans": _spans(SPANS, problem.mask, by_key=False),
        "sizes": sizes,
        "split": split,
        "scale": Float(FORWARD_SCALE),
        "DONE": done,
        "TILE": config.tile,
        "BLOCK": config.block,
    }
    launch = Launch(f"{KERNELS}.forward:attend", programs * max(parts, 1), args, _options(config))
    return Plan((launch,), (scratch,), uses_counters=True) if scratch else Plan((launch,))


def backward(
    problem: Gradients, for_queries: Config, for_keys: Config, device: Device, done: int = NOTHING
) -> Plan:
    launches = (
        _query_gradient(problem, for_queries, device, done),
        _key_and_value_gradients(problem, for_keys, device, done),
    )
    statistics = Scratch("fp32", 2 * prod(problem.q.shape[:2]) * _padded_queries(problem))
    return Plan(launches, (statistics,))


def _padded_queries(problem: Attention) -> int:
    return QUERY_UNIT * int(cdiv(problem.queries, QUERY_UNIT))


def _query_gradient(problem: Gradients, config: Config, device: Device, done: int) -> Launch:
    sizes = _sizes(problem, device, _padded_queries(problem) * problem.group, config.tile)
    args = {
        "q": _heads(Q, problem.q),
        "k": _heads(K, problem.k, config),
        "v": _heads(V, problem.v, config),
        "out": _heads(OUT, problem.out),
        "grad": _heads(GRAD, problem.grad or problem.out),
        "grad_q": _heads(GRAD_Q, dense_like(problem.q, problem.q.shape)),
        "log_sums": Pointer(LOG_SUMS, "fp32"),
        "statistics": Pointer(STATISTICS, "fp32"),
        "mask": _mask(MASK, problem.mask, by_key=False),
        "spans": _spans(SPANS, problem.mask, by_key=False),
        "sizes": sizes,
        "scale": Float(BACKWARD_SCALE),
        "DONE": done,
        "TILE": config.tile,
        "BLOCK": config.block,
    }
    programs = sizes.all_key_heads.value * sizes.tiles.value
    return Launch(f"{KERNELS}.backward:query_gradient", programs, args, _options(config))


def _key_and_value_gradients(
    problem: Gradients, config: Config, device: Device, done: int
) -> Launch:
    sizes = _sizes(problem, device, problem.keys, config.tile)
    args = {
        "q": _heads(Q, problem.q, config),
        "k": _heads(K, problem.k),
        "v": _heads(V, problem.v),
        "grad": _heads(GRAD, problem.grad or problem.out, config),
        "grad_k": _heads(GRAD_K, dense_like(problem.k, problem.k.shape)),
        "grad_v": _heads(GRAD_V, dense_like(problem.v, problem.v.shape)),
        "statistics": Pointer(STATISTICS, "fp32"),
        "mask": _mask(MASK, problem.mask, by_key=True),
        "spans": _spans(KEY_SPANS, problem.mask, by_key=True),
        "row_spans": _spans(SPANS, problem.mask, by_key=False),
        "sizes": sizes,
        "scale": Float(BACKWARD_SCALE),
        "DONE": done,
        "APART": bool(config.apart),
        "TILE": config.tile,
        "BLOCK": config.block,
    }
    programs = sizes.all_key_heads.value * sizes.tiles.value * (2 if config.apart else 1)
    return Launch(f"{KERNELS}.backward:key_and_value_gradients", programs, args, _options(config))


def spans(problem: MaskSpans, device: Device) -> Plan:
    mask, by_key = problem.mask, problem.by_key
    batch, heads, lines = spans_shape(mask.shape, mask.strides, by_key)
    tile_lines, places, warps = ONE_LINE if lines == 1 else COLUMNS if by_key else ROWS
    length = mask.shape[2 if by_key else 3]
    args = {
        "mask": _mask(GIVEN_MASK, mask, by_key),
        "spans": _spans(FOUND_SPANS, mask, by_key),
        "row_spans": _spans(ROW_SPANS if by_key else FOUND_SPANS, mask, by_key=False),
        "heads": Int(heads),
        "lines": _counted(lines),
        "length": _counted(length) if mask.shape[2] > 1 else Int(length),
        "BY_KEY": by_key,
        "LINES": tile_lines,
        "PLACES": 16 if device.interpreted else places,
    }
    programs = batch * heads * cdiv(lines, tile_lines)
    return Plan((Launch(f"{KERNELS}.spans:find_spans", programs, args, {"num_warps": warps}),))


def _options(config: Config) -> dict[str, int]:
    limit = {"maxnreg": config.registers} if config.registers else {}
    return {"num_warps": config.warps, "num_stages": config.stages} | limit


def _sizes(problem: Attention, device: Device, lines: int, tile: int) -> Sizes:
    all_heads = problem.batch * problem.key_heads
    head_bytes = problem.keys * (problem.k.shape[3] + problem.v.shape[3]) * ITEM_BYTES
    section = min(max(int(L2_SHARE * device.l2_bytes / head_bytes), 1), all_heads)
    counts = (problem.key_heads, all_heads, cdiv(lines, tile), section)
    return Sizes(Int(problem.queries), Int(problem.keys), *map(Int, counts), problem.group)  # type: ignore[call-arg]


def _heads(slot: int, view: View, walked_by: Config | None = None) -> Heads:
    batch, head, token, _ = view.strides
    width, descriptor = view.shape[3], None
    if walked_by and walked_by.tma:
        strides = (*(stride or UNIT for stride in view.strides[:3]), 1)  # TMA takes no 0
        block = (1, 1, walked_by.block, block_width(width))
        descriptor = Descriptor(slot, view.dtype, view.shape, strides, block)
    steps = Int(batch, UNIT, wide=True), Int(head, UNIT, wide=True), Int(token, UNIT)
    return Heads(Pointer(slot, view.dtype), *steps, descriptor, width, block_width(width))


def _mask(slot: int, view: View, by_key: bool) -> Mask:
    """Tell the compiler if the rows are aligned. One query's never are, whatever its length."""
    batch, head, row, column = view.strides
    is_aligned = column == 1 and not (view.misalignment_bytes or (batch | head | row) % 16)
    is_aligned &= view.shape[2] > 1
    pointer = Pointer(slot, view.dtype, VECTOR_BYTES if is_aligned else view.item_bytes)
    steps = [Int(step, 16 if is_aligned else 1, wide=True) for step in (batch, head, row)]
    along_row = 1 if column == 1 else Int(column, wide=True)
    line, place = (along_row, steps[2]) if by_key else (steps[2], along_row)
    return Mask(pointer, steps[0], steps[1], line, place)


def _spans(slot: int, mask: View, by_key: bool) -> Spans:
    batch, heads, lines = spans_shape(mask.shape, mask.strides, by_key)
    chunk = max(power_of_two(mask.shape[2 if by_key else 3]) // CHUNK_COUNT, SMALLEST_CHUNK)
    return Spans(
        Pointer(slot, "i32"),
        Int(heads * FIELDS * lines if batch > 1 else 0, wide=True),
        Int(FIELDS * lines if heads > 1 else 0, wide=True),
        Int(lines),
        Int(1 if lines > 1 else 0),
        Int(chunk.bit_length() - 1),
    )


def _counted(count: int) -> Int:
    """A load can be as wide as what divides its bound."""
    return Int(count, 1 if count % 16 else 16)
