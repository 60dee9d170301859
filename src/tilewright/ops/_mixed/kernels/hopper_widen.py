"""Weights go from shared memory to wgmma's left operand, with no value leaving its thread.

A conversion instruction would be the bottleneck. Instead two weights at a time are masked into the
mantissas of a constant, from which the constant is then subtracted. An integer zero point of int4
weights joins that constant, and so costs no instruction of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._gemm.kernels.steps import Tile
from tilewright.ops._mixed.kernels.arguments import InterleaveRows, Weights
from tilewright.ops._mixed.kernels.pointer import PLANES, RUN


@gluon.constexpr_function
def _widening(is_bf16: bool, bits: int, shift: int | None, is_raised: bool = False) -> str:
    """The PTX widens the signed field at `shift` in both halves of a register, or its low bytes.

    If it `is_raised`, the constant is left in.
    """

    def twice(half: int) -> str:
        return hex(half * 0x10001)

    # At these values, 128 and 1024, a mantissa counts in ones.
    kind, base = ("bf16x2", 0x4300) if is_bf16 else ("f16x2", 0x6400)
    sign, field = 1 << (bits - 1), (1 << bits) - 1
    placing = "prmt.b32 x, $1, $1, 0x1100;" if shift is None else f"shr.u32 x, $1, {shift};"
    lines = ["{ .reg .b32 x, y;", placing]
    if is_bf16 and bits == 8:  # seven bits fill the mantissa, so the sign goes into the constant
        lines.append(f"lop3.b32 y, x, {twice(sign)}, {twice(base)}, 0x6a;")
        lines.append(f"lop3.b32 x, x, {twice(field - sign)}, {twice(base)}, 0x6a;")
    else:
        lines.append(f"mov.b32 y, {twice(base + sign)};")
        lines.append(f"lop3.b32 x, x, {twice(field)}, y, 0x6a;")  # (x & field) ^ y
    return " ".join([*lines, "mov.b32 $0, x; }" if is_raised else f"sub.{kind} $0, x, y; }}"])


@gluon.constexpr_function
def _int4_constant(is_bf16: bool) -> int:
    return (128 if is_bf16 else 1024) + 8


@gluon.constexpr_function
def _in_pairs(operation: str, is_bf16: bool) -> str:
    return f"{operation}.{'bf16x2' if is_bf16 else 'f16x2'} $0, $1, $2;"


@gluon.jit
def _field(
    words: gl.tensor,
    TYPE: gl.constexpr,
    BITS: gl.constexpr,
    SHIFT: gl.constexpr,
    RAISED: gl.constexpr = False,
) -> gl.tensor:
    ASM: gl.constexpr = _widening(TYPE.is_bf16(), BITS, SHIFT, RAISED)
    return gl.inline_asm_elementwise(ASM, "=r,r", [words], TYPE.value, True, 2)


@gluon.jit
def load_words(
    weights: Weights, tile: gl.shared_memory_descriptor, INDEX: gl.constexpr, like: gl.tensor
) -> gl.tensor:
    """This loads one run of K of a warpgroup's tile, each word where `like` has its place."""
    ROWS: gl.constexpr = like.shape[0]
    if weights.bits == 4:
        WIDTH: gl.constexpr = RUN // PLANES
        return tile.slice(INDEX * WIDTH, WIDTH, dim=1).load(like.type.layout)
    elif weights.source.k_major:
        pairs, _ = gl.split(like.reshape([ROWS, RUN // 2, 2]))
        return tile.slice(INDEX * RUN // 2, RUN // 2, dim=1).load(pairs.type.layout)
    else:
        rows = _in_row_order(like, weights).reshape([ROWS // 2, 2, RUN])
        pairs, _ = gl.split(rows.permute([0, 2, 1]))
        return tile.slice(INDEX * RUN, RUN, dim=1).load(pairs.type.layout)


@gluon.jit
def widen(words: gl.tensor, weights: Weights, like: gl.tensor, RAISED: gl.constexpr) -> gl.tensor:
    TYPE: gl.constexpr = like.dtype
    if weights.bits == 4:
        even = gl.join(_field(words, TYPE, 4, 0, RAISED), _field(words, TYPE, 4, 8, RAISED))
        odd = gl.join(_field(words, TYPE, 4, 4, RAISED), _field(words, TYPE, 4, 12, RAISED))
        run = gl.join(even, odd).permute([0, 2, 3, 1]).reshape(like.shape)
    elif weights.source.k_major:
        # A word is the two weights that one register wants. It is passed once for each.
        wide = words.to(gl.uint16, bitcast=True).to(gl.uint32)
        twice = gl.join(wide, wide).reshape(like.shape)
        twice = gl.convert_layout(twice, like.type.layout, assert_trivial=True)
        ASM: gl.constexpr = _widening(TYPE.is_bf16(), 8, None)
        run = gl.inline_asm_elementwise(ASM, "=r,r,r", [twice], like.dtype, True, 2)
    else:
        rows = gl.join(_field(words, TYPE, 8, 0), _field(words, TYPE, 8, 8))
        run = _in_mma_order(rows.permute([0, 2, 1]).reshape(like.shape), weights)
    return gl.convert_layout(run, like.type.layout, assert_trivial=True)


@gluon.jit
def load_by_group(
    vectors: gl.shared_memory_descriptor, weights: Weights, like: gl.tensor, RAISED: gl.constexpr
) -> gl.tuple:
    """A step's scales, or its zero points, are one tile like `like` for each of its groups."""
    ordered = _in_row_order(like, weights)
    COUNT: gl.constexpr = vectors.shape[0]
    tiles = ()
    for index in gl.static_range(COUNT):
        vector = vectors.index(index).load(gl.SliceLayout(1, ordered.type.layout))
        if RAISED:
            vector = vector.to(gl.int32) + _int4_constant(like.dtype.is_bf16())
        tile = _in_mma_order(gl.broadcast(vector.to(like.dtype)[:, None], ordered)[0], weights)
        tiles += (gl.convert_layout(tile, like.type.layout, assert_trivial=True),)
    return tiles


@gluon.jit
def apply_by_group(
    OPERATION: gl.constexpr,
    run: gl.tensor,
    tiles: gl.tuple,
    START: gl.constexpr,
    SPAN: gl.constexpr,
) -> gl.tensor:
    """OPERATION is PTX's name for it, and START is the run's place in the step."""
    tile = tiles[START // SPAN]
    if SPAN < RUN:
        is_later = gl.arange(0, RUN, gl.SliceLayout(0, run.type.layout))[None, :] >= SPAN
        tile = gl.where(is_later, tiles[START // SPAN + 1], tile)
    ASM: gl.constexpr = _in_pairs(OPERATION, run.dtype.is_bf16())
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [run, tile], run.dtype, True, 2)


@gluon.jit
def _in_row_order(tile: gl.tensor, weights: Weights) -> gl.tensor:
    """A thread has rows r and r + 8 of a wgmma. For N-major int8, those stand for 2r and 2r + 1."""
    if weights.bits == 8 and not weights.source.k_major:
        return _interleaved(tile)
    else:
        return tile


@gluon.jit
def _interleaved(tile: gl.tensor) -> gl.tensor:
    split = tile.reshape([tile.shape[0] // 16, 2, 8, tile.shape[1]])
    return split.permute([0, 2, 1, 3]).reshape(tile.shape)


@gluon.jit
def interleaved_row(row: gl.tensor) -> gl.tensor:
    return row // 16 * 16 + row % 8 * 2 + row // 8 % 2


@gluon.jit
def interleave_rows(
    step: InterleaveRows, held: gl.tensor, chunks: gl.tuple, tile: Tile
) -> gl.tuple:
    ordered = ()
    for index in gl.static_range(len(chunks)):
        ordered += ((_interleaved(chunks[index][0]),),)
    return ordered


@gluon.jit
def _in_mma_order(tile: gl.tensor, weights: Weights) -> gl.tensor:
    if weights.bits == 8 and not weights.source.k_major:
        split = tile.reshape([tile.shape[0] // 16, 8, 2, tile.shape[1]])
        return split.permute([0, 2, 1, 3]).reshape(tile.shape)
    else:
        return tile
