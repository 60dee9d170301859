"""One program a tile, or a slice of K of a tile. Any strides, any GPU."""

import triton
import triton.language as tl

from tilewright.ops._matmul.kernels.arguments import Divisor, Epilogue, Exchange, Matrix, Sizes
from tilewright.ops._matmul.kernels.epilogue import finish
from tilewright.ops._matmul.kernels.tiles import addresses, divide, locate, store_tile


@triton.jit
def matmul_pointer(
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    epilogue: Epilogue,
    exchange: Exchange,
    slices: Divisor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K_DIVIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    first, last = 0, sizes.k // BLOCK_K
    has_tail = True
    if slices.value is not None:
        tile, part = divide(tile, slices)
        first, _ = divide(part * last, slices)
        last, _ = divide((part + 1) * last, slices)
        has_tail = part == 0
    batch, top, left = locate(tile, sizes, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    ks = tl.arange(0, BLOCK_K)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first, last):
        k = step * BLOCK_K + ks
        a_tile = tl.load(addresses(a, batch, rows, k[None, :]), mask=rows < sizes.m, other=0.0)
        b_tile = tl.load(addresses(b, batch, k[:, None], cols), mask=cols < sizes.n, other=0.0)
        acc = _multiply(a_tile, b_tile, acc, PRECISION)
    # The ragged end is peeled off, since a K mask in the loop can rule out vector loads.
    if not K_DIVIDES and has_tail:
        k = sizes.k // BLOCK_K * BLOCK_K + ks
        a_inside = (rows < sizes.m) & (k[None, :] < sizes.k)
        b_inside = (cols < sizes.n) & (k[:, None] < sizes.k)
        a_tile = tl.load(addresses(a, batch, rows, k[None, :]), mask=a_inside, other=0.0)
        b_tile = tl.load(addresses(b, batch, k[:, None], cols), mask=b_inside, other=0.0)
        acc = _multiply(a_tile, b_tile, acc, PRECISION)

    if slices.value is not None:
        size: tl.constexpr = BLOCK_M * BLOCK_N
        partials = exchange.partials + tile * slices.value * size
        partials += (rows - top) * BLOCK_N + (cols - left)
        tl.store(partials + part * size, acc, mask=rows < sizes.m)
        tl.debug_barrier()  # one thread signals for all, so all must have stored
        if tl.atomic_add(exchange.counters + tile, 1, sem="acq_rel") < slices.value - 1:
            return
        tl.store(exchange.counters + tile, 0)
        acc = _sum_in_order(partials, rows < sizes.m, slices.value, GATHER)
    result = finish(acc, epilogue, sizes, batch, rows, cols)
    store_tile(epilogue.out, sizes, batch, rows, cols, result)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32_rounded":
        return tl.dot(_round_to_tf32(a), _round_to_tf32(b), acc, input_precision="tf32")
    else:
        return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores truncate, which biases every product towards zero; cuBLAS rounds first."""
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _sum_in_order(
    partials: tl.tensor, inside: tl.tensor, count: tl.tensor, GATHER: tl.constexpr
) -> tl.tensor:
    """Gives the same bits whichever slice arrived last. GATHER loads are in flight at once."""
    total = tl.zeros(partials.shape, tl.float32)
    for first in range(0, count, GATHER):
        for offset in tl.static_range(GATHER):
            part = first + offset
            total += tl.load(
                partials + part * partials.numel,
                mask=inside & (part < count),
                other=0.0,
                cache_modifier=".cg",
            )
    return total
