"""This kernel takes any strides, any GPU, and operands that are gathered through an index."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Matrix, Scales, Sizes
from tilewright.ops._gemm.kernels.epilogue import finish_values
from tilewright.ops._gemm.kernels.scaling import BLOCK, add_product, row_block_scales, zero_sums
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._gemm.kernels.tiles import addresses
from tilewright.ops._grouped.kernels.arguments import Routing
from tilewright.ops._grouped.kernels.routing import Route, first_cursor, job_of, route


@triton.jit
def grouped_pointer(
    a: Matrix,
    b: Matrix,
    out: Matrix,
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
        found, cursor = route(tl.cast(tile, tl.int32), cursor, sizes, routing, BLOCK_M, BLOCK_N)
        rows = found.top + tl.arange(0, BLOCK_M)[:, None]
        cols = found.left + tl.arange(0, BLOCK_N)[None, :]
        a_rows, is_real = rows, rows < found.bottom
        if routing.row_groups is not None:
            is_real &= tl.load(routing.row_groups + rows, mask=is_real) == found.group
            if routing.gather is not None:
                a_rows, is_real = _gather(routing, rows, is_real)

        acc = zero_sums(a.ptr.dtype.element_ty, BLOCK_M, BLOCK_N)
        for step in range(tl.cdiv(found.k_end - found.k_start, BLOCK_K)):
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)
            a_k, _, a_inside = _places(k[None, :], found, sizes, routing)
            _, b_k, b_inside = _places(k[:, None], found, sizes, routing)
            a_tile = tl.load(addresses(a, 0, a_rows, a_k), mask=is_real & a_inside, other=0.0)
            b_inside &= cols < sizes.n
            b_tile = tl.load(addresses(b, found.group, b_k, cols), mask=b_inside, other=0.0)
            if scales.by_block:
                acc += tl.dot(a_tile, b_tile) * _block_scales(
                    scales, sizes, found, step * BLOCK_K, rows, cols
                )
            else:
                acc = add_product(a_tile, b_tile, acc, scales, sizes, rows, cols, 0, PRECISION)

        job = job_of(found, routing, BLOCK_K)
        (result,) = finish_values(
            (acc,), epilogue, Tile(sizes.m, sizes.n, job.batch, found.left, job), rows, cols
        )
        if routing.row_groups is not None:  # a row of zeros times NaN would not be zero
            result = tl.where(is_real, result, 0)
        inside = (rows < found.bottom) & (cols < sizes.n)
        tl.store(addresses(out, found.group, rows, cols), result, mask=inside)


@triton.jit
def _block_scales(
    scales: Scales, sizes: Sizes, found: Route, k: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    places = addresses(scales.b, found.group, k // BLOCK, cols // BLOCK)
    of_b = tl.load(places, mask=cols < sizes.n, other=0.0).to(tl.float32)
    return row_block_scales(scales, sizes, rows, k).to(tl.float32) * of_b


@triton.jit
def _places(k: tl.tensor, found: Route, sizes: Sizes, routing: Routing) -> tl.tuple:
    """The result says where `a` and `b` have these places of the job's K, and which count."""
    if routing.along_k:
        k += found.k_start
        a_k, b_k, inside = k, k, k < found.k_end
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
