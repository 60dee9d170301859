"""The gradient of depthwise weights, by the sliding kernel's walk.

A thread keeps one filter's sums in registers, and slides down a strip of the image. Each input line
is read once, and multiplied by all the lines of the output's gradient that have a tap on it.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid, Slide
from tilewright.ops._conv.kernels.strips import find_strip, read_lines, widened, zeros
from tilewright.ops._gemm.kernels.arguments import Divisor


@triton.jit
def conv_weight_sliding(
    x: Grid,
    grad: Grid,
    partials: tl.tensor,
    down: Axis,
    across: Axis,
    strips: Divisor,
    bands: Divisor,
    band_lines: tl.tensor,
    threads: tl.tensor,
    slide: Slide,
) -> None:
    """`partials` is [bands, images, strips, taps, filters]."""
    thread, band, image, first_x, cols, left, source = find_strip(
        x, across, strips, bands, threads, slide
    )
    grads_at = grad.ptr + image * grad.n + cols * grad.c + first_x * grad.w
    room = across.outputs.value - first_x

    # Turn t reads the first lines under output t, which are also under the LAG outputs before it.
    LAG: tl.constexpr = (slide.tall - 1) // slide.stride_y
    first = band * band_lines
    past = tl.minimum(first + band_lines, down.outputs.value)
    end = tl.minimum(tl.cdiv(down.size + down.padding, slide.stride_y), past + LAG)

    lines = widened(read_lines(source, x, left, first, down, across, slide), slide.has_ptx)
    grads = widened(_read_grads(grads_at, grad, first, past, room, slide), slide.has_ptx)
    grads += zeros(LAG * slide.strip, slide.threads)
    sums = zeros(slide.tall * slide.wide, slide.threads)
    for turn in range(first, end):
        lines_ahead = read_lines(source, x, left, turn + 1, down, across, slide)
        grads_ahead = _read_grads(grads_at, grad, turn + 1, past, room, slide)
        sums = _add_products(sums, lines, grads, slide)
        lines = widened(lines_ahead, slide.has_ptx)  # only now, as it waits for the loads
        grads = widened(grads_ahead, slide.has_ptx) + grads[: LAG * slide.strip]

    target = partials + (band * threads + thread - cols) * len(sums) + cols
    for tap in tl.static_range(len(sums)):
        tl.store(target + tap * slide.filters, sums[tap], mask=thread < threads)


@triton.jit
def _read_grads(
    start: tl.tensor, grad: Grid, line: tl.tensor, past: tl.tensor, room: tl.tensor, slide: Slide
) -> tl.tuple:
    values = ()
    for out_x in tl.static_range(slide.strip):
        inside = line < past
        if out_x >= slide.sure_outputs:
            inside &= out_x < room
        values += (tl.load(start + line * grad.h + out_x * grad.w, mask=inside, other=0.0),)
    return values


@triton.jit
def _add_products(sums: tl.tuple, lines: tl.tuple, grads: tl.tuple, slide: Slide) -> tl.tuple:
    """`grads` has a strip for each output line under way, the newest first."""
    added = ()
    for age in tl.static_range(len(grads) // slide.strip):
        for phase in tl.static_range(min(slide.stride_y, slide.tall - age * slide.stride_y)):
            for dx in tl.static_range(slide.wide):
                total = sums[(age * slide.stride_y + phase) * slide.wide + dx]
                for out_x in tl.static_range(slide.strip):
                    value = lines[phase * slide.reach + out_x * slide.stride_x + dx]
                    total += value * grads[age * slide.strip + out_x]
                added += (total,)
    return added
