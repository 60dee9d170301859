"""These multiply tiles in each precision, and scale 8-bit ones by block."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK, Scales, Sizes
from tilewright.ops._gemm.kernels.tiles import addresses

BLOCK = tl.constexpr(SCALE_BLOCK)


@triton.jit
def zero_sums(INPUT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLS), tl.int32 if tl.int8 == INPUT else tl.float32)


@triton.jit
def add_product(
    a: tl.tensor,
    b: tl.tensor,
    acc: tl.tensor,
    scales: Scales,
    sizes: Sizes,
    rows: tl.tensor,
    cols: tl.tensor,
    k: tl.tensor,
    PRECISION: tl.constexpr = None,
) -> tl.tensor:
    if scales.by_block:
        a_scale = row_block_scales(scales, sizes, rows, k)
        return acc + tl.dot(a, b) * (a_scale * column_block_scales(scales, sizes, cols, k))
    elif scales.promotes:
        return tl.dot(a, b, acc, max_num_imprecise_acc=min(a.shape[1], BLOCK))
    else:
        return multiply_tiles(a, b, acc, PRECISION)


@triton.jit
def multiply_tiles(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32_rounded":
        return tl.dot(_round_to_tf32(a), _round_to_tf32(b), acc, input_precision="tf32")
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which biases every product towards zero; cuBLAS rounds first."""
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def row_block_scales(scales: Scales, sizes: Sizes, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    inside = (rows < sizes.m) & (k < sizes.k)
    return tl.load(addresses(scales.a, 0, rows, k // BLOCK), mask=inside, other=0.0)


@triton.jit
def column_block_scales(scales: Scales, sizes: Sizes, cols: tl.tensor, k: tl.tensor) -> tl.tensor:
    inside = (cols < sizes.n) & (k < sizes.k)
    return tl.load(addresses(scales.b, 0, k // BLOCK, cols // BLOCK), mask=inside, other=0.0)
