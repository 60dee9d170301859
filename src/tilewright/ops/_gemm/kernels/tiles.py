"""These find, load and store tiles. Gluon kernels call them too."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Divisor, Matrix, Sizes


@triton.jit
def divide(x: tl.tensor, divisor: Divisor) -> tl.tuple:
    """The result is the quotient and the remainder."""
    quotient = (x.to(tl.int64) * divisor.multiplier >> divisor.shift).to(tl.int32)
    return quotient, x - quotient * divisor.value


@triton.jit
def divide_runs(x: tl.tensor, runs: Divisor, RUN: tl.constexpr) -> tl.tuple:
    """This divides by so many runs, in a way that lets Triton see that a run stays contiguous."""
    quotient, run = divide(x // RUN, runs)
    return quotient, run * RUN + x % RUN


@triton.jit
def locate(tile: tl.tensor, sizes: Sizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The result is the batch index, first row and first column of a tile."""
    batch = 0
    if sizes.matrix_tiles.value is not None:
        batch, tile = divide(tile, sizes.matrix_tiles)
    group, within = divide(tile, sizes.group_tiles)
    col, row = divide(within, sizes.group_m)
    last_col, last_row = divide(within, sizes.last_group_m)
    whole = group < sizes.whole_groups
    row = group * sizes.group_m.value + tl.where(whole, row, last_row)
    return batch, row * BLOCK_M, tl.where(whole, col, last_col) * BLOCK_N


@triton.jit
def addresses(matrix: Matrix, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`rows` is a column vector and `cols` a row vector; a broadcast axis keeps extent 1."""
    ptr = matrix.ptr
    if matrix.run is not None:
        batch, rows = divide_runs(rows, matrix.image_runs, matrix.run)
    if matrix.batch is not None:
        ptr += batch * matrix.batch
    if matrix.row is not None:
        ptr += rows * matrix.row
    if matrix.col is not None:
        ptr += cols * matrix.col
    return ptr


@triton.jit
def load_addend(
    matrix: Matrix, sizes: Sizes, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """This loads an [M, N] operand's tile as fp32 or int32, reading a broadcast value once."""
    inside = True
    if matrix.row is not None or matrix.run is not None:
        inside &= rows < sizes.m
    if matrix.col is not None:
        inside &= cols < sizes.n
    values = tl.load(addresses(matrix, batch, rows, cols), mask=inside, other=0.0)
    return values if values.dtype == tl.int32 else values.to(tl.float32)


@triton.jit
def store_tile(
    out: Matrix, sizes: Sizes, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor, tile: tl.tensor
) -> None:
    tl.store(addresses(out, batch, rows, cols), tile, mask=(rows < sizes.m) & (cols < sizes.n))
