"""This kernel takes any strides, any GPU, and operands that are gathered through an index."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Epilogue, Matrix, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import multiply_tiles
from tilewright.ops._gemm.kernels.tiles import addresses
from tilewright.ops._grouped.kernels.routing import Job, Routing, find_job, first_cursor


@triton.jit
def grouped_pointer(
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    routing: Routing,
    epilogue: Epilogue,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    cursor = first_cursor()
    for tile in range(tl.program_id(0), sizes.tiles, tl.num_programs(0)):
        job, cursor = find_job(tl.cast(tile, tl.int32), cursor, sizes, routing, BLOCK_M, BLOCK_N)
        rows = job.top + tl.arange(0, BLOCK_M)[:, None]
        cols = job.left + tl.arange(0, BLOCK_N)[None, :]
        a_rows, is_real = rows, rows < job.bottom
        if routing.row_groups is not None:
            is_real &= tl.load(routing.row_groups + rows, mask=is_real) == job.group
            if routing.gather is not None:
                a_rows, is_real = _gather(routing, rows, is_real)

        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(job.k_end - job.k_start, BLOCK_K)):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)
            a_k, _, a_inside = _places(k[None, :], job, sizes, routing)
            _, b_k, b_inside = _places(k[:, None], job, sizes, routing)
            a_tile = tl.load(addresses(a, 0, a_rows, a_k), mask=is_real & a_inside, other=0.0)
            b_inside &= cols < sizes.n
            b_tile = tl.load(addresses(b, job.group, b_k, cols), mask=b_inside, other=0.0)
            acc = multiply_tiles(a_tile, b_tile, acc, PRECISION)

        if routing.row_groups is not None:  # a row of zeros times NaN would not be zero
            acc = tl.where(is_real, acc, 0.0)
        result = finish(acc, epilogue, sizes, job.group, rows, cols)
        inside = (rows < job.bottom) & (cols < sizes.n)
        tl.store(addresses(epilogue.out, job.group, rows, cols), result, mask=inside)


@triton.jit
def _places(k: tl.tensor, job: Job, sizes: Sizes, routing: Routing) -> tl.tuple:
    """The result says where `a` and `b` have these places of the job's K, and which count."""
    if routing.along_k:
        k += job.k_start
        a_k, b_k, inside = k, k, k < job.k_end
        if routing.gathered == "a":
            a_k, inside = _gather(routing, k, inside)
        elif routing.gathered == "b":
            b_k, inside = _gather(routing, k, inside)
        return a_k, b_k, inside
    else:
        return k, k, k < sizes.k  # whose divisibility, unlike the job's, allows vector loads


@triton.jit
def _gather(routing: Routing, places: tl.tensor, inside: tl.tensor) -> tl.tuple:
    found = tl.load(routing.gather + places, mask=inside, other=-1)
    return found, (found >= 0) & (found < routing.gathered_rows)
