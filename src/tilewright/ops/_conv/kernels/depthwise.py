"""Each channel has its own filter, so there is no product for the tensor cores.

A thread makes a strip of outputs, one under another, and reads each input of theirs only once.
"""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Axis, Grid4
from tilewright.ops._conv.kernels.window import is_inside
from tilewright.ops._gemm.kernels.arguments import Divisor, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.steps import Epilogue
from tilewright.ops._gemm.kernels.tiles import addresses, divide


@triton.jit
def conv_depthwise(
    x: Grid4,
    weight: Grid4,
    down: Axis,
    across: Axis,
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
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """`strips` are those down one image. TAPS, STRIDE and DILATION are of that axis too."""
    tile, channel_tile = divide(tl.program_id(0), channel_tiles)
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
            place = cols * weight.n + tap_y * weight.h + tap_x * weight.w
            factors += (tl.load(weight.ptr + place, mask=cols < sizes.n).to(tl.float32),)
        for dy in tl.static_range((STRIP - 1) * STRIDE + (TAPS - 1) * DILATION + 1):
            inside = is_real & is_inside(in_x, across) & is_inside(top + dy, down)
            values = tl.load(planes + in_x * x.w + dy * x.h, mask=inside, other=0.0).to(tl.float32)
            sums = _add_line(sums, values, factors, dy, STRIDE, DILATION)

    for index in tl.static_range(STRIP):
        out_y = strip * STRIP + index
        rows = (image * down.outputs.value + out_y) * across.outputs.value + out_x
        result = finish(sums[index], epilogue, sizes, 0, rows, cols)
        inside = is_real & (out_y < down.outputs.value)
        tl.store(addresses(out, 0, rows, cols), result, mask=inside)


@triton.jit
def _add_line(
    sums: tl.tuple,
    values: tl.tensor,
    factors: tl.tuple,
    DY: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tuple:
    """The line goes to each output of the strip with a tap on it. An unused one is not read."""
    added = ()
    for index in tl.static_range(len(sums)):
        total = sums[index]
        for tap in tl.static_range(len(factors)):
            if index * STRIDE + tap * DILATION == DY:
                total += values * factors[tap]
        added += (total,)
    return added
