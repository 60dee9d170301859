"""All the fused kernels begin and end a tile with these. Gluon kernels call them too."""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import Finish, Part
from tilewright.ops._gemm.kernels.activations import LOG2_E
from tilewright.ops._gemm.kernels.arguments import Matrix, Sizes
from tilewright.ops._gemm.kernels.tiles import addresses, load_addend


@triton.jit
def has_tile(part: Part, left: tl.tensor) -> tl.tensor:
    return (left >= part.start) & (left < part.start + part.n)


@triton.jit
def own_columns(
    part: Part,
    INDEX: tl.constexpr,
    finish: Finish,
    left: tl.tensor,
    across: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """For places across a tile, this gives their columns in one weight, and which it has."""
    if finish.is_paired:
        cols = left // (BLOCK_N // 2) // 2 * (BLOCK_N // 2) + across % (BLOCK_N // 2)
        return cols, (across // (BLOCK_N // 2) == INDEX) & (cols < part.n)
    else:
        cols = left - part.start + across
        return cols, (cols >= 0) & (cols < part.n)


@triton.jit
def add_biases(
    acc: tl.tensor,
    parts: tl.tuple,
    finish: Finish,
    left: tl.tensor,
    across: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    for index in tl.static_range(finish.weights):
        if parts[index].bias.ptr is not None:
            cols, has = own_columns(parts[index], index, finish, left, across, BLOCK_N)
            bias = tl.load(addresses(parts[index].bias, 0, 0, cols), mask=has, other=0.0)
            acc += bias.to(tl.float32)
    return acc


@triton.jit
def load_kept(
    kept: tl.tuple, finish: Finish, sizes: Sizes, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    tiles = ()
    if finish.reads_kept:
        for index in tl.static_range(2):
            tiles += (load_addend(kept[index], sizes, 0, rows, cols),)
    return tiles


@triton.jit
def finished(finish: Finish, tiles: tl.tuple, OUT_TYPE: tl.constexpr) -> tl.tuple:
    """`tiles` are the sums, and any kept ones. The result has the values to store."""
    wide, values = (), ()
    if finish.combine is not None:
        wide += finish.combine(finish, tiles, OUT_TYPE)
    if finish.keeps_sums:
        wide += tiles
    for index in tl.static_range(len(wide)):
        values += (wide[index].to(OUT_TYPE),)
    return values


@triton.jit
def exp_below(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """This gives exp(x - largest), which is 0 and not NaN while all so far have been -inf."""
    return tl.exp2((x - tl.where(largest == -float("inf"), 0.0, largest)) * LOG2_E)


@triton.jit
def larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """A NaN wins, as it does in PyTorch. `tl.max` would pass over it."""
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_statistics(tile: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """A softmax needs each row's largest value, and the sum of its exponentials below that."""
    tile = tl.where(inside, tile.to(tl.float32), -float("inf"))
    largest = tl.reduce(tile, 1, larger)[:, None]
    return largest, tl.sum(exp_below(tile, largest), 1)[:, None]


@triton.jit
def merge_statistics(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    largest = larger(first[0], second[0])
    total = first[1] * exp_below(first[0], largest) + second[1] * exp_below(second[0], largest)
    return largest, total


@triton.jit
def store_statistics(
    maxima: Matrix, totals: Matrix, found: tl.tuple, rows: tl.tensor, col: tl.tensor, m: tl.tensor
) -> None:
    tl.store(addresses(maxima, 0, rows, col), found[0], mask=rows < m)
    tl.store(addresses(totals, 0, rows, col), found[1], mask=rows < m)
