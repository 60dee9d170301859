"""wgmma takes any multiple of 8 columns, where Triton takes only powers of two.

So the kernel multiplies by a tile of the next power of two, and each wgmma is narrowed in the PTX.
The sums past the real width keep their first values, and the assembler drops their registers.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright._triton.ptx import Instruction, at_entry, replace_all

MARK = re.compile(r"/\* narrow to (\d+) \*/")
WGMMA = Instruction(
    "wgmma.mma_async",
    re.compile(
        r"(?P<start>wgmma\.mma_async\S+\.m64n)\d+(?P<kind>k\S+)\s+\{(?P<sums>[^}]+)\},"
        r"(?P<a>[^,]+),(?P<b>[^,]+),(?P<rest>[^;]+);"
    ),
)
NARROWED = """{{
    .reg .b64 moved; .reg .b32 low, high;
    mov.b64 {{low, high}}, {b}; add.u32 low, low, b_offset; mov.b64 moved, {{low, high}};
    {start}{width}{kind} {{{sums}}}, {a}, moved, {rest};
}}"""


@gluon.constexpr_function
def _mark(width: int) -> str:
    return f"/* narrow to {width} */ shr.u32 b_offset, $1, 4; mov.b32 $0, 0;"


@gluon.jit
def narrow_to(WIDTH: gl.constexpr, offset_bytes: gl.tensor) -> None:
    """The wgmmas that follow read WIDTH columns of b, from so far past the tile that they name.

    Narrow tiles lie closer together than Triton can index them. A kernel has only one WIDTH.
    """
    gl.inline_asm_elementwise(_mark(WIDTH), "=r,r", [offset_bytes], gl.int32, False, 1)


def rewrite(ptx: str) -> str:
    if not (mark := MARK.search(ptx)):
        return ptx
    width = int(mark[1])

    def narrowed(sums: str, **parts: str) -> str:
        # A thread holds four sums for each 8 columns, in their order.
        return NARROWED.format(width=width, sums=",".join(sums.split(",")[: width // 2]), **parts)

    return at_entry(replace_all(ptx, WGMMA, narrowed), ".reg .b32 b_offset;")
