"""Finding, loading and storing tiles. Gluon kernels call these too."""

import triton
import triton.language as tl

from tilewright.ops._matmul.kernels.arguments import Matrix, Sizes


@triton.jit
def count_tiles(sizes: Sizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    tiles = tl.cdiv(sizes.m, BLOCK_M) * tl.cdiv(sizes.n, BLOCK_N)
    if sizes.batch is not None:
        tiles *= sizes.batch
    return tiles


@triton.jit
def locate(tile: tl.tensor, sizes: Sizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The batch index, first row and first column of a tile."""
    tiles_m = tl.cdiv(sizes.m, BLOCK_M)
    tiles_n = tl.cdiv(sizes.n, BLOCK_N)
    batch = 0
    if sizes.batch is not None:
        batch = tile // (tiles_m * tiles_n)
        tile -= batch * (tiles_m * tiles_n)
    top = tile // (sizes.band * tiles_n) * sizes.band
    height = tl.minimum(tiles_m - top, sizes.band)
    within = tile - top * tiles_n
    return batch, (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def addresses(matrix: Matrix, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`rows` is a column vector and `cols` a row vector; a broadcast axis keeps extent 1."""
    ptr = matrix.ptr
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
    """Loads an [M, N] operand's tile as fp32, reading a broadcast value only once."""
    inside = True
    if matrix.row is not None:
        inside &= rows < sizes.m
    if matrix.col is not None:
        inside &= cols < sizes.n
    return tl.load(addresses(matrix, batch, rows, cols), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    out: Matrix, sizes: Sizes, batch: tl.tensor, rows: tl.tensor, cols: tl.tensor, tile: tl.tensor
) -> None:
    tl.store(addresses(out, batch, rows, cols), tile, mask=(rows < sizes.m) & (cols < sizes.n))
