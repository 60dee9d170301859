"""A rotary embedding turns each column of a head's first half with its partner in the second.

The head may have an RMS norm of its own first, as Qwen3's has. Gluon kernels call these too.
"""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import ROTATED_WEIGHTS, Finish
from tilewright.ops._gemm.kernels.arguments import Matrix
from tilewright.ops._gemm.kernels.tiles import addresses

ROTATED = tl.constexpr(ROTATED_WEIGHTS)


@triton.jit
def fused_rotary(
    outs: tl.tuple,
    kept: tl.tuple,
    parts: tl.tuple,
    finish: Finish,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Each program turns a row of Q and of K, in place."""
    HALF: tl.constexpr = finish.head_size // 2
    row, cols = tl.program_id(0), tl.arange(0, BLOCK_HALF)[None, :]
    cos = _halves(kept[0], row, cols, cols < HALF, HALF)
    sin = _halves(kept[1], row, cols, cols < HALF, HALF)
    for index in tl.static_range(ROTATED):
        for start in range(0, parts[index].n, BLOCK_HEADS * finish.head_size):
            heads = start + tl.arange(0, BLOCK_HEADS)[:, None] * finish.head_size
            inside = (heads < parts[index].n) & (cols < HALF)
            low, high = _halves(outs[index], row, heads + cols, inside, HALF)
            if parts[index].head_norm.ptr is not None:
                squares = tl.sum(low * low + high * high, 1)[:, None]
                scale = tl.rsqrt(squares / finish.head_size + finish.eps)
                weight = _halves(parts[index].head_norm, row, cols, cols < HALF, HALF)
                low, high = low * scale * weight[0], high * scale * weight[1]
            places = addresses(outs[index], 0, row, heads + cols)
            tl.store(places, low * cos[0] - high * sin[0], inside)
            tl.store(places + HALF, high * cos[1] + low * sin[1], inside)


@triton.jit
def _halves(
    matrix: Matrix, row: tl.tensor, cols: tl.tensor, inside: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    low = tl.load(addresses(matrix, 0, row, cols), inside, 0.0)
    high = tl.load(addresses(matrix, 0, row, cols + HALF), inside, 0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def normalised_heads(
    chunks: tl.tuple, parts: tl.tuple, finish: Finish, left: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """The chunks make up whole heads. Those of a weight that is not rotated stay as they are."""
    WIDTH: tl.constexpr = chunks[0].shape[1]
    EACH: tl.constexpr = finish.head_size // WIDTH
    is_rotated, normed = left < parts[1].start + parts[1].n, ()
    for first in tl.static_range(0, len(chunks), EACH):
        squares = chunks[first] * chunks[first]
        for index in tl.static_range(1, EACH):
            squares += chunks[first + index] * chunks[first + index]
        scale = tl.rsqrt(tl.sum(squares, 1)[:, None] / finish.head_size + finish.eps)
        scale = tl.where(is_rotated, scale, 1.0)
        for index in tl.static_range(EACH):
            of_q = addresses(parts[0].head_norm, 0, 0, index * WIDTH + cols)
            of_k = addresses(parts[1].head_norm, 0, 0, index * WIDTH + cols)
            weight = tl.load(tl.where(left < parts[1].start, of_q, of_k), is_rotated, 1.0)
            normed += (chunks[first + index] * scale * weight.to(tl.float32),)
    return normed


@triton.jit
def rotated_chunk(
    chunks: tl.tuple,
    INDEX: tl.constexpr,
    tables: tl.tuple,
    parts: tl.tuple,
    finish: Finish,
    left: tl.tensor,
) -> tl.tensor:
    """The chunks make up whole heads, and `tables` are this one's cosines and sines."""
    APART: tl.constexpr = finish.head_size // 2 // chunks[0].shape[1]
    if INDEX // APART % 2 == 0:
        turned = chunks[INDEX] * tables[0] - chunks[INDEX + APART] * tables[1]
    else:
        turned = chunks[INDEX] * tables[0] + chunks[INDEX - APART] * tables[1]
    return tl.where(left < parts[1].start + parts[1].n, turned, chunks[INDEX])
