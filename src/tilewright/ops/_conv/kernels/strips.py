"""What the sliding kernels share: a thread's strip of one channel, and its lines of the input."""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid, Slide
from tilewright.ops._conv.kernels.window import is_inside
from tilewright.ops._gemm.kernels.arguments import Divisor
from tilewright.ops._gemm.kernels.tiles import divide


@triton.jit
def find_strip(
    x: Grid, across: Axis, strips: Divisor, bands: Divisor, threads: tl.tensor, slide: Slide
) -> tl.tuple:
    """Give a thread's number, band, image, first output, filter, first input and its address.

    Threads run along the channels, then the strips, then the images. A program has one band.
    """
    block, band = divide(tl.program_id(0), bands)
    thread = block * slide.threads + tl.arange(0, slide.threads)
    cols = (thread.to(tl.uint32) % slide.filters).to(tl.int32)
    image, strip = divide(tl.minimum(thread, threads - 1) // slide.filters, strips)
    left = strip * (slide.strip * slide.stride_x) - across.padding
    source = x.ptr + image * x.n + cols // slide.multiplier * x.c + left * x.w
    return thread, band, image, strip * slide.strip, cols, left, source


@triton.jit
def zeros(COUNT: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    made = ()
    for _ in tl.static_range(COUNT):
        made += (tl.zeros([THREADS], tl.float32),)
    return made


@triton.jit
def read_lines(
    source: tl.tensor,
    x: Grid,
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
def widened(values: tl.tuple, HAS_PTX: tl.constexpr) -> tl.tuple:
    wide = ()
    for index in tl.static_range(len(values)):
        value = values[index].to(tl.float32)
        if HAS_PTX:  # or LLVM would pack the 16-bit values in pairs for the next turn
            value = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=f,f", [value], tl.float32, False, 1
            )
        wide += (value,)
    return wide
