"""A rotary embedding turns each column of a head's first half with its partner in the second.

The head may have an RMS norm of its own first, as Qwen3's has. Gluon kernels call these too.
"""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import ROTATED_WEIGHTS, Part
from tilewright.ops._fused.kernels.norm import norm_factor
from tilewright.ops._fused.kernels.steps import Rotate
from tilewright.ops._gemm.kernels.arguments import Matrix
from tilewright.ops._gemm.kernels.steps import Chunk, Tile
from tilewright.ops._gemm.kernels.tiles import addresses

ROTATED = tl.constexpr(ROTATED_WEIGHTS)


@triton.jit
def fused_rotary(
    outs: tl.tuple,
    tables: tl.tuple,
    parts: tl.tuple,
    norms: tl.tuple,
    eps: tl.tensor,
    ADDS_ONE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Each program turns a row of Q and of K, in place."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    row, cols = tl.program_id(0), tl.arange(0, BLOCK_HALF)[None, :]
    cos = _halves(tables[0], row, cols, cols < HALF, HALF)
    sin = _halves(tables[1], row, cols, cols < HALF, HALF)
    for index in tl.static_range(ROTATED):
        for start in range(0, parts[index].n, BLOCK_HEADS * HEAD_SIZE):
            heads = start + tl.arange(0, BLOCK_HEADS)[:, None] * HEAD_SIZE
            inside = (heads < parts[index].n) & (cols < HALF)
            low, high = _halves(outs[index], row, heads + cols, inside, HALF)
            if norms[index].ptr is not None:
                squares = tl.sum(low * low + high * high, 1)[:, None]
                scale = tl.rsqrt(squares / HEAD_SIZE + eps)
                weight = _halves(norms[index], row, cols, cols < HALF, HALF)
                low = low * scale * norm_factor(weight[0], ADDS_ONE)
                high = high * scale * norm_factor(weight[1], ADDS_ONE)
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
def is_rotated(k_part: Part, tile: Tile) -> tl.tensor:
    return tile.left < k_part.start + k_part.n


@triton.jit
def find_partners(step: Rotate, held: tl.tensor, chunks: tl.tuple, tile: Tile) -> tl.tuple:
    """Give each chunk the one from the other half of its head. The chunks make up whole heads."""
    APART: tl.constexpr = step.head_size // 2 // chunks[0][0].shape[1]
    pairs = ()
    for index in tl.static_range(len(chunks)):
        pairs += (chunks[index] + chunks[index - APART if index // APART % 2 else index + APART],)
    return pairs


@triton.jit
def rotate(step: Rotate, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk) -> tl.tuple:
    own, partner, cos, sin = values
    if chunk.place * own.shape[1] % step.head_size < step.head_size // 2:
        turned = own * cos - partner * sin
    else:
        turned = own * cos + partner * sin
    return (tl.where(is_rotated(step.k_part, tile), turned, own),)
