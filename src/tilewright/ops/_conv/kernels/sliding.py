"""A wide depthwise filter is bound by instructions, so here most are multiply-adds.

A thread keeps one channel's whole filter in registers, and slides down a strip of the image. Each
input line is read once, and added to all the output lines that have a tap on it.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid, Slide
from tilewright.ops._conv.kernels.strips import find_strip, read_lines, widened, zeros
from tilewright.ops._gemm.kernels.arguments import Divisor, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import addresses


@triton.jit
def conv_sliding(
    x: Grid,
    weight: Grid,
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
    thread, band, image, first_x, cols, left, source = find_strip(
        x, across, strips, bands, threads, slide
    )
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

    first_lines = read_lines(source, x, left, start, down, across, slide)
    factors, lines = _filter(weight, cols, slide), widened(first_lines, slide.has_ptx)
    empty, sums = zeros(slide.strip, slide.threads), zeros(LAG * slide.strip, slide.threads)
    for turn in range(start, end):
        ahead = read_lines(source, x, left, turn + 1, down, across, slide)
        added = _add_lines(empty + sums, lines, factors, slide)
        sums, done = added[: LAG * slide.strip], added[LAG * slide.strip :]
        if turn - LAG >= first:
            _write(done, target, room, turn - LAG, across, sizes, out, epilogue, slide)
        lines = widened(ahead, slide.has_ptx)  # only now, as it waits for the loads
    for line in range(end - LAG, past):
        moved = empty + sums
        sums, done = moved[: LAG * slide.strip], moved[LAG * slide.strip :]
        if line >= first:
            _write(done, target, room, line, across, sizes, out, epilogue, slide)


@triton.jit
def _filter(weight: Grid, cols: tl.tensor, slide: Slide) -> tl.tuple:
    """The taps are read as one tile: a load of one tap would touch a cache line a thread."""
    tap = tl.arange(0, slide.padded_taps)[None, :]
    places = cols[:, None] * weight.n + tap * weight.w
    TAPS: tl.constexpr = slide.tall * slide.wide
    stored, factors = _columns(tl.load(weight.ptr + places, mask=tap < TAPS).to(tl.float32)), ()
    for index in tl.static_range(TAPS):
        factors += (stored[TAPS - 1 - index if slide.is_mirrored else index],)
    return factors


@triton.jit
def _columns(tile: tl.tensor) -> tl.tuple:
    if tile.shape[1] == 2:
        return tl.split(tile)
    else:
        low, high = tl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1))
        return _columns(low) + _columns(high)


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
