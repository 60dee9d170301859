"""Triton 3.6 cannot emit TMA's im2col mode, so this writes it into the PTX.

The kernel issues an ordinary 3-D load between two marks, with the six coordinates packed into
its three.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright._triton.gluon import tma_load
from tilewright._triton.ptx import Instruction, emit, replace_marked

TILED_LOAD = Instruction(
    "cp.async.bulk.tensor",
    re.compile(
        r"(?P<guard>@!?%\w+\s+)?cp\.async\.bulk\.tensor\.3d\.(?P<to>shared::\w+)\.global\S*\s+"
        r"(?P<tile>\[[^\]]+\]),\s*\[(?P<map>[^,]+),\s*\{(?P<x>[^,]+),(?P<y>[^,]+),(?P<z>[^}]+)\}\],"
        r"\s*(?P<barrier>\[[^\]]+\]);"
    ),
)
IM2COL_LOAD = """{{
    .reg .b32 c, w, h, n, taps; .reg .b16 dw, dh;
    and.b32 c, {x}, 0xffff; shr.u32 taps, {x}, 16;
    cvt.u16.u32 dw, taps; shr.u16 dh, dw, 8; and.b16 dw, dw, 0xff;
    bfe.s32 w, {y}, 0, 16; shr.s32 h, {y}, 16; mov.b32 n, {z};
    {guard}cp.async.bulk.tensor.4d.{to}.global.im2col.mbarrier::complete_tx::bytes
        {tile}, [{map}, {{c, w, h, n}}], {barrier}, {{dw, dh}};
}}"""


@gluon.jit
def pack_pixel(h: gl.tensor, w: gl.tensor) -> gl.tensor:
    return (h << 16) | (w & 0xFFFF)


@gluon.jit
def pack_tap(dh: gl.tensor, dw: gl.tensor, channel: gl.tensor) -> gl.tensor:
    return (dh << 24) | (dw << 16) | channel


@gluon.jit
def im2col_load(
    descriptor: gl.tensor,
    image: gl.tensor,
    pixel: gl.tensor,
    tap: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    """This loads a row of channels for each output pixel, from the window at `pixel`."""
    emit("/* im2col begins */")
    tma_load(descriptor, [image, pixel, tap], barrier, tile)
    emit("/* im2col ends */")


def rewrite(ptx: str) -> str:
    return replace_marked(ptx, "im2col", TILED_LOAD, IM2COL_LOAD)
