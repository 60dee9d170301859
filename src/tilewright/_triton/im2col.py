"""Triton 3.6 cannot emit TMA's im2col mode, so this writes it into the PTX.

The kernel issues an ordinary 3-D load between two marks, with all the coordinates packed into
its three. A line is an image whose height is 1, and whose width may take all of a coordinate.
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
LOAD = """{{{{
    .reg .b32 c, w, h, d, n, taps; .reg .b16 dw, dh, dd;
    and.b32 c, {{x}}, 0xffff; shr.u32 taps, {{x}}, 16; cvt.u16.u32 dw, taps;
    {unpacking}
    {{guard}}cp.async.bulk.tensor.{rank}d.{{to}}.global.im2col.mbarrier::complete_tx::bytes
        {{tile}}, [{{map}}, {{{{{start}}}}}], {{barrier}}, {{{{{offsets}}}}};
}}}}"""
PLANE = "bfe.s32 w, {y}, 0, 16; shr.s32 h, {y}, 16;"
UNPACKINGS = {
    "line": "mov.b32 w, {y}; mov.b32 h, 0; mov.b32 n, {z}; mov.b16 dh, 0;",
    "image": PLANE + " mov.b32 n, {z}; shr.u16 dh, dw, 8; and.b16 dw, dw, 0xff;",
    "volume": PLANE + " and.b32 n, {z}, 0xffff; shr.s32 d, {z}, 16; shr.u16 dd, dw, 10;"
    " shr.u16 dh, dw, 5; and.b16 dh, dh, 31; and.b16 dw, dw, 31;",
}
FLAT = {"rank": 4, "start": "c, w, h, n", "offsets": "dw, dh"}
DEEP = {"rank": 5, "start": "c, w, h, d, n", "offsets": "dw, dh, dd"}


@gluon.constexpr_function
def _mark(dimensions: int, edge: str) -> str:
    return f"/* im2col_{('line', 'image', 'volume')[dimensions - 1]} {edge} */"


@gluon.jit
def pack_window(image: gl.tensor, corner: gl.tuple) -> gl.tuple:
    if len(corner) == 1:
        return image, corner[0]
    elif len(corner) == 2:
        return image, (corner[0] << 16) | (corner[1] & 0xFFFF)
    else:
        return (corner[0] << 16) | image, (corner[1] << 16) | (corner[2] & 0xFFFF)


@gluon.jit
def pack_tap(offsets: gl.tuple, channel: gl.tensor) -> gl.tensor:
    BITS: gl.constexpr = 5 if len(offsets) == 3 else 8
    packed = offsets[0]
    for axis in gl.static_range(1, len(offsets)):
        packed = (packed << BITS) | offsets[axis]
    return (packed << 16) | channel


@gluon.jit
def im2col_load(
    descriptor: gl.tensor,
    window: gl.tuple,
    tap: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    DIMENSIONS: gl.constexpr,
) -> None:
    """Load a row of channels for each output pixel, from the one whose `window` is given on."""
    emit(_mark(DIMENSIONS, "begins"))
    tma_load(descriptor, [window[0], window[1], tap], barrier, tile)
    emit(_mark(DIMENSIONS, "ends"))


def rewrite(ptx: str) -> str:
    for kind, unpacking in UNPACKINGS.items():
        template = LOAD.format(unpacking=unpacking, **(DEEP if kind == "volume" else FLAT))
        ptx = replace_marked(ptx, f"im2col_{kind}", TILED_LOAD, template)
    return ptx
