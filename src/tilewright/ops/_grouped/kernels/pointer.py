"""This kernel takes any strides, any GPU, and operands that are gathered through an index."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Epilogue, Matrix, Scales, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.scaling import BLOCK, add_product, row_block_scales, zero_sums
from tilewright.ops._gemm.kernels.tiles import addresses, load_addend
from tilewright.ops._grouped.kernels.routing import Job, Routing, find_job, first_cursor


@triton.jit
def grouped_pointer(
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    routing: Routing,
    scales: Scales,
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

        acc = zero_sums(a.ptr.dtype.element_ty, BLOCK_M, BLOCK_N)
        for step in range(tl.cdiv(job.k_end - job.k_start, BLOCK_K)):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)
            a_k, _, a_inside = _places(k[None, :], job, sizes, routing)
            _, b_k, b_inside = _places(k[:, None], job, sizes, routing)
            a_tile = tl.load(addresses(a, 0, a_rows, a_k), mask=is_real & a_inside, other=0.0)
            b_inside &= cols < sizes.n
            b_tile = tl.load(addresses(b, job.group, b_k, cols), mask=b_inside, other=0.0)
            if scales.by_block:
                acc += tl.dot(a_tile, b_tile) * _block_scales(
                    scales, sizes, job, step * BLOCK_K, rows, cols
                )
            else:
                acc = add_product(a_tile, b_tile, acc, scales, sizes, rows, cols, 0, PRECISION)

        if not scales.by_block:
            acc = _scaled(acc, scales, sizes, job, routing, rows, cols)
        if routing.row_groups is not None:  # a row of zeros times NaN would not be zero
            acc = tl.where(is_real, acc, 0.0)
        result = finish(acc, epilogue, sizes, job.group, rows, cols)
        inside = (rows < job.bottom) & (cols < sizes.n)
        tl.store(addresses(epilogue.out, job.group, rows, cols), result, mask=inside)


@triton.jit
def _block_scales(
    scales: Scales, sizes: Sizes, job: Job, k: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    places = addresses(scales.b, job.group, k // BLOCK, cols // BLOCK)
    of_b = tl.load(places, mask=cols < sizes.n, other=0.0).to(tl.float32)
    return row_block_scales(scales, sizes, rows, k).to(tl.float32) * of_b


@triton.jit
def _scaled(
    acc: tl.tensor,
    scales: Scales,
    sizes: Sizes,
    job: Job,
    routing: Routing,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    """Rows past the last group have no weights' scale, and their own may hold anything."""
    if scales.a.ptr is not None:
        acc = tl.where(job.k_end > 0, acc * load_addend(scales.a, sizes, 0, rows, cols), 0.0)
    if scales.b.ptr is not None:
        of_b = load_addend(scales.b, sizes, tl.minimum(job.group, routing.groups - 1), rows, cols)
        acc = tl.where(job.k_end > 0, acc * of_b, 0.0)
    return acc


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
