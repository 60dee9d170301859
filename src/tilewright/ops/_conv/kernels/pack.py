"""This kernel copies images, or weights, into channels-last lines with zeros around them."""

import triton
import triton.language as tl

from tilewright.ops._conv.kernels.arguments import Grid
from tilewright.ops._conv.kernels.window import offset_of


@triton.jit
def conv_pack(
    source: Grid,
    packed: Grid,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    margin: tl.tensor,
    packed_width: tl.tensor,
    packed_channels: tl.tensor,
    BLOCK_W: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    deep, wide = tl.cdiv(packed_channels, BLOCK_C), tl.cdiv(packed_width, BLOCK_W)
    tile = tl.program_id(0)
    line = tile // (deep * wide)
    image, place = line // height, (line % height,)
    if depth is not None:
        image, place = image // depth, (image % depth, line % height)
    xs = tile // deep % wide * BLOCK_W + tl.arange(0, BLOCK_W)[:, None]
    cs = tile % deep * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    inside = (xs >= margin) & (xs - margin < width) & (cs < channels)
    places = image * source.n + offset_of(source, place + (xs - margin,)) + cs * source.c
    values = tl.load(source.ptr + places, mask=inside, other=0.0)
    places = image * packed.n + offset_of(packed, place + (xs,)) + cs
    tl.store(packed.ptr + places, values, mask=(xs < packed_width) & (cs < packed_channels))
