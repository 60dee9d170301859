"""Each channel has its own filter, so there is no product for the tensor cores.

A thread makes a strip of outputs, one under another, and reads each input of theirs only once.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Grid
from tilewright.ops._conv.kernels.phases import enter_phase, pixel_of, weights_tap
from tilewright.ops._conv.kernels.window import is_inside, offset_of
from tilewright.ops._gemm.kernels.arguments import Divisor, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import addresses, divide


@triton.jit
def conv_depthwise(
    x: Grid,
    weight: Grid,
    axes: tl.tuple,
    phases: tl.tuple,
    phase_count: Divisor,
    strips: Divisor,
    strip_count: tl.tensor,
    channel_tiles: Divisor,
    sizes: Sizes,
    out: Matrix,
    epilogue: Epilogue,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STRIP: tl.constexpr,
    TAPS: tl.constexpr,
    SURE_TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """`strips` are those down one image. TAPS, STRIDE and DILATION are of that axis too.

    Every phase has SURE_TAPS of those taps. `sizes.m` counts the pixels of all the phases.
    """
    tile, phase = tl.program_id(0), 0
    if phase_count.value is not None:
        tile, phase = divide(tile, phase_count)
    own_axes, last_tap = enter_phase(phase, axes, phases)
    down, across = own_axes
    tile, channel_tile = divide(tile, channel_tiles)
    places = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = channel_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    if CHANNELS_LAST:  # threads run along the last axis
        places, cols = places[:, None], cols[None, :]
    else:
        places, cols = places[None, :], cols[:, None]
    line, out_x = divide(places, across.outputs)
    image, strip = divide(line, strips)
    top = strip * (STRIP * STRIDE) - down.padding
    is_real = (places < strip_count) & (cols < sizes.n)
    planes = x.ptr + image * x.n + top * x.h + cols // MULTIPLIER * x.c

    sums = ()
    for _ in tl.static_range(STRIP):
        sums += (tl.zeros(is_real.shape, tl.float32),)
    for tap_x in range(across.taps.value):
        in_x = out_x * across.stride - across.padding + tap_x * across.dilation
        factors = ()
        for tap_y in tl.static_range(TAPS):
            tap = weights_tap((tl.full([], tap_y, tl.int32), tap_x), last_tap, phases)
            wanted = (cols < sizes.n) & (tap_y < SURE_TAPS or tap_y < down.taps.value)
            place = cols * weight.n + offset_of(weight, tap)
            factors += (tl.load(weight.ptr + place, mask=wanted).to(tl.float32),)
        for dy in tl.static_range((STRIP - 1) * STRIDE + (TAPS - 1) * DILATION + 1):
            inside = is_real & is_inside(in_x, across) & is_inside(top + dy, down)
            values = tl.load(planes + in_x * x.w + dy * x.h, mask=inside, other=0.0).to(tl.float32)
            sums = _add_line(
                sums, values, factors, down.taps.value, dy, SURE_TAPS, STRIDE, DILATION
            )

    for index in tl.static_range(STRIP):
        out_y = strip * STRIP + index
        rows = (image * down.outputs.value + out_y) * across.outputs.value + out_x
        inside = is_real & (out_y < down.outputs.value)
        if phase_count.value is not None:
            rows, is_in_image = pixel_of(rows, phase, axes, phases)
            inside &= is_in_image
        result = finish(sums[index], epilogue, sizes, 0, rows, cols)
        tl.store(addresses(out, 0, rows, cols), result, mask=inside)


@triton.jit
def _add_line(
    sums: tl.tuple,
    values: tl.tensor,
    factors: tl.tuple,
    taps: tl.tensor,
    DY: tl.constexpr,
    SURE_TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tuple:
    """The line goes to each output of the strip with a tap on it. An unused one is not read."""
    added = ()
    for index in tl.static_range(len(sums)):
        total = sums[index]
        for tap in tl.static_range(len(factors)):
            if index * STRIDE + tap * DILATION == DY:
                more = total + values * factors[tap]
                total = more if tap < SURE_TAPS else tl.where(tap < taps, more, total)
        added += (total,)
    return added
