"""A wide depthwise filter is bound by instructions, so here most are multiply-adds.

A thread keeps one channel's whole filter in registers, and slides down a strip of the image. Each
input line is read once, and added to all the output lines that have a tap on it.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid4, Slide
from tilewright.ops._conv.kernels.window import is_inside
from tilewright.ops._gemm.kernels.arguments import Divisor, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import addresses, divide


@triton.jit
def conv_sliding(
    x: Grid4,
    weight: Grid4,
    down: Axis,
    across: Axis,
    strips: Divisor,
    bands: Divisor,
    band_lines: tl.tensor,
    threads: tl.tensor,
    sizes: Sizes,
    out: Matrix,
    epilogue: Epilogue,
    slide: Slide,
) -> None:
    """Threads run along the channels, then the strips, then the images. A program has one band."""
    block, band = divide(tl.program_id(0), bands)
    thread = block * slide.threads + tl.arange(0, slide.threads)
    cols = (thread.to(tl.uint32) % slide.filters).to(tl.int32)
    image, strip = divide(tl.minimum(thread, threads - 1) // slide.filters, strips)
    left = strip * (slide.strip * slide.stride_x) - across.padding
    source = x.ptr + image * x.n + cols // slide.multiplier * x.c + left * x.w
    first_x = strip * slide.strip
    target = (image * down.outputs.value * across.outputs.value + first_x, cols)
    room = tl.where(thread < threads, across.outputs.value - first_x, 0)

    # Turn t reads the first lines under output t, and so finishes output t - LAG.
    LAG: tl.constexpr = (slide.tall - 1) // slide.stride_y
    first = band * band_lines
    past = tl.minimum(first + band_lines, down.outputs.value)
    # Turns that would read only padding are left out.
    start = tl.minimum(tl.maximum(down.padding // slide.stride_y, first), first + LAG)
    end = tl.minimum(
        tl.maximum(tl.cdiv(down.size + down.padding, slide.stride_y), past), past + LAG
    )

    first_lines = _read(source, x, left, start, down, across, slide)
    factors, lines = _filter(weight, cols, slide), _widened(first_lines, slide.has_ptx)
    zeros, sums = _zeros(slide.strip, slide.threads), _zeros(LAG * slide.strip, slide.threads)
    for turn in range(start, end):
        ahead = _read(source, x, left, turn + 1, down, across, slide)
        added = _add_lines(zeros + sums, lines, factors, slide)
        sums, done = added[: LAG * slide.strip], added[LAG * slide.strip :]
        if turn - LAG >= first:
            _write(done, target, room, turn - LAG, across, sizes, out, epilogue, slide)
        lines = _widened(ahead, slide.has_ptx)  # only now, as it waits for the loads
    for line in range(end - LAG, past):
        moved = zeros + sums
        sums, done = moved[: LAG * slide.strip], moved[LAG * slide.strip :]
        if line >= first:
            _write(done, target, room, line, across, sizes, out, epilogue, slide)


@triton.jit
def _zeros(COUNT: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    zeros = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros([THREADS], tl.float32),)
    return zeros


@triton.jit
def _filter(weight: Grid4, cols: tl.tensor, slide: Slide) -> tl.tuple:
    """The taps are read as one tile: a load of one tap would touch a cache line a thread."""
    tap = tl.arange(0, slide.padded_taps)[None, :]
    places = cols[:, None] * weight.n + tap * weight.w
    return _columns(tl.load(weight.ptr + places, mask=tap < slide.tall * slide.wide).to(tl.float32))


@triton.jit
def _columns(tile: tl.tensor) -> tl.tuple:
    if tile.shape[1] == 2:
        return tl.split(tile)
    else:
        low, high = tl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1))
        return _columns(low) + _columns(high)


@triton.jit
def _read(
    source: tl.tensor,
    x: Grid4,
    left: tl.tensor,
    turn: tl.tensor,
    down: Axis,
    across: Axis,
    slide: Slide,
) -> tl.tuple:
    values = ()
    for phase in tl.static_range(slide.stride_y):
        y = turn * slide.stride_y + phase - down.padding
        start = source + y * x.h
        for dx in tl.static_range(slide.reach):
            inside = is_inside(y, down)
            if dx < slide.first_sure or dx >= slide.past_sure:
                inside &= is_inside(left + dx, across)
            values += (tl.load(start + dx * x.w, mask=inside, other=0.0),)
    return values


@triton.jit
def _widened(values: tl.tuple, HAS_PTX: tl.constexpr) -> tl.tuple:
    wide = ()
    for index in tl.static_range(len(values)):
        value = values[index].to(tl.float32)
        if HAS_PTX:  # or LLVM would pack the 16-bit values in pairs for the next turn
            value = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=f,f", [value], tl.float32, False, 1
            )
        wide += (value,)
    return wide


@triton.jit
def _add_lines(sums: tl.tuple, lines: tl.tuple, factors: tl.tuple, slide: Slide) -> tl.tuple:
    """`sums` has a strip for each output line under way, the newest first."""
    added = ()
    for age in tl.static_range(len(sums) // slide.strip):
        for out_x in tl.static_range(slide.strip):
            total = sums[age * slide.strip + out_x]
            for phase in tl.static_range(min(slide.stride_y, slide.tall - age * slide.stride_y)):
                for dx in tl.static_range(slide.wide):
                    value = lines[phase * slide.reach + out_x * slide.stride_x + dx]
                    total += value * factors[(age * slide.stride_y + phase) * slide.wide + dx]
            added += (total,)
    return added


@triton.jit
def _write(
    sums: tl.tuple,
    target: tl.tuple,
    room: tl.tensor,
    line: tl.tensor,
    across: Axis,
    sizes: Sizes,
    out: Matrix,
    epilogue: Epilogue,
    slide: Slide,
) -> None:
    rows, cols = target[0] + line * across.outputs.value, target[1]
    results = ()
    for out_x in tl.static_range(len(sums)):  # before any store, so that a bias is read once
        results += (finish(sums[out_x], epilogue, sizes, 0, rows + out_x, cols),)
    start = addresses(out, 0, rows, cols)
    for out_x in tl.static_range(len(sums)):
        inside = (0 if out_x < slide.sure_outputs else out_x) < room
        tl.store(start + out_x * out.row, results[out_x], mask=inside)
