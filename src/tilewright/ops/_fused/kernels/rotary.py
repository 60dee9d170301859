"""A rotary embedding turns pairs of a head's columns: of all of them, or of its first ones.

The head may have an RMS norm of its own first, as Qwen3's has. Gluon kernels call these too.
"""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import ROTATED_WEIGHTS, Pairs, Part
from tilewright.ops._fused.kernels.steps import Rotate
from tilewright.ops._gemm.kernels.arguments import Matrix
from tilewright.ops._gemm.kernels.norm import norm_factor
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
    pairs: Pairs,
    ADDS_ONE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    """Each program turns a row of Q and of K, in place."""
    row = tl.program_id(0)
    cos = _load_pairs(tables[0], row, 0, True, pairs)
    sin = _load_pairs(tables[1], row, 0, True, pairs)
    for index in tl.static_range(ROTATED):
        for start in range(0, parts[index].n, BLOCK_HEADS * HEAD_SIZE):
            heads = start + tl.arange(0, BLOCK_HEADS)[:, None] * HEAD_SIZE
            inside = heads < parts[index].n
            first, second = _load_pairs(outs[index], row, heads, inside, pairs)
            if norms[index].ptr is not None:
                squares = tl.sum(first * first + second * second, 1)[:, None]
                if BLOCK_REST:  # the norm also covers the columns that do not turn
                    cols = 2 * pairs.number + tl.arange(0, BLOCK_REST)[None, :]
                    places = addresses(outs[index], 0, row, heads + cols)
                    rest = tl.load(places, inside & (cols < HEAD_SIZE), 0.0).to(tl.float32)
                    squares += tl.sum(rest * rest, 1)[:, None]
                scale = tl.rsqrt(squares / HEAD_SIZE + eps)
                weight = _load_pairs(norms[index], row, 0, True, pairs)
                first = first * scale * norm_factor(weight[0], ADDS_ONE)
                second = second * scale * norm_factor(weight[1], ADDS_ONE)
                if BLOCK_REST:
                    factor = tl.load(addresses(norms[index], 0, row, cols), cols < HEAD_SIZE)
                    rest = rest * scale * norm_factor(factor, ADDS_ONE)
                    tl.store(places, rest, inside & (cols < HEAD_SIZE))
            turned = first * cos[0] - second * sin[0], second * cos[1] + first * sin[1]
            _store_pairs(outs[index], row, heads, inside, pairs, turned)


@triton.jit
def _load_pairs(
    matrix: Matrix, row: tl.tensor, heads: tl.tensor, inside: tl.tensor, pairs: Pairs
) -> tl.tuple:
    """Give the first column of each pair and the second, in the heads that start at `heads`."""
    if pairs.interleaved:
        cols = tl.arange(0, 2 * pairs.block)[None, :]
        inside &= cols < 2 * pairs.number
        both = tl.load(addresses(matrix, 0, row, heads + cols), inside, 0.0)
        first, second = tl.split(tl.reshape(both, [both.shape[0], pairs.block, 2]))
    else:
        cols = tl.arange(0, pairs.block)[None, :]
        inside &= cols < pairs.number
        first = tl.load(addresses(matrix, 0, row, heads + cols), inside, 0.0)
        second = tl.load(addresses(matrix, 0, row, heads + cols + pairs.number), inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_pairs(
    out: Matrix, row: tl.tensor, heads: tl.tensor, inside: tl.tensor, pairs: Pairs, values: tl.tuple
) -> None:
    if pairs.interleaved:
        cols = tl.arange(0, 2 * pairs.block)[None, :]
        both = tl.interleave(values[0], values[1])
        tl.store(addresses(out, 0, row, heads + cols), both, inside & (cols < 2 * pairs.number))
    else:
        cols = tl.arange(0, pairs.block)[None, :]
        places = addresses(out, 0, row, heads + cols)
        inside &= cols < pairs.number
        tl.store(places, values[0], inside)
        tl.store(places + pairs.number, values[1], inside)


@triton.jit
def is_rotated(k_part: Part, tile: Tile) -> tl.tensor:
    return tile.left < k_part.start + k_part.n


@triton.jit
def find_partners(step: Rotate, held: tl.tensor, chunks: tl.tuple, tile: Tile) -> tl.tuple:
    """Give each chunk the one from the other half that it turns with. They make up whole heads."""
    EACH: tl.constexpr = step.head_size // chunks[0][0].shape[1]
    APART: tl.constexpr = step.rotary_size // 2 // chunks[0][0].shape[1]
    pairs = ()
    for index in tl.static_range(len(chunks)):
        pairs += (chunks[index] + chunks[index + APART if index % EACH < APART else index - APART],)
    return pairs


@triton.jit
def rotate(step: Rotate, held: tl.tensor, values: tl.tuple, tile: Tile, chunk: Chunk) -> tl.tuple:
    own, partner, cos, sin = values
    ACROSS: tl.constexpr = chunk.place * own.shape[1] % step.head_size
    if step.rotary_size // 2 > ACROSS:
        turned = own * cos - partner * sin
    elif step.rotary_size > ACROSS:
        turned = own * cos + partner * sin
    else:
        turned = own
    return (tl.where(is_rotated(step.k_part, tile), turned, own),)
