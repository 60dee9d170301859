"""Split-K takes one launch: the last slice of a tile to finish adds up all of them."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Divisor, Exchange
from tilewright.ops._gemm.kernels.tiles import divide


@triton.jit
def find_slice(steps: tl.tensor, slices: Divisor) -> tl.tuple:
    """The result is this program's tile, its number among the slices, and its range of steps."""
    tile, part, first, last = tl.program_id(0), 0, 0, steps
    if slices.value is not None:
        tile, part = divide(tile, slices)
        first, last = steps_of(part, steps, slices)
    return tile, part, first, last


@triton.jit
def steps_of(part: tl.tensor, steps: tl.tensor, slices: Divisor) -> tl.tuple:
    first, _ = divide(part * steps, slices)
    last, _ = divide((part + 1) * steps, slices)
    return first, last


@triton.jit
def hand_in(
    acc: tl.tensor,
    inside: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    slices: Divisor,
    exchange: Exchange,
) -> tl.tuple:
    """The result says where the tile's partial sums are, and whether others are still to come."""
    partials = exchange.partials + tile * slices.value * acc.numel
    rows, cols = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    partials += rows * acc.shape[1] + cols
    tl.store(partials + part * acc.numel, acc, mask=inside)
    tl.debug_barrier()  # one thread signals for all, so all must have stored
    return partials, tl.atomic_add(exchange.counters + tile, 1, sem="acq_rel") < slices.value - 1


@triton.jit
def add_up(
    partials: tl.tensor,
    inside: tl.tensor,
    tile: tl.tensor,
    slices: Divisor,
    exchange: Exchange,
    GATHER: tl.constexpr,
) -> tl.tensor:
    """The bits are the same whichever slice arrived last. GATHER loads are in flight at once."""
    tl.store(exchange.counters + tile, 0)
    total = tl.zeros(partials.shape, partials.dtype.element_ty)
    for first in range(0, slices.value, GATHER):
        for offset in tl.static_range(GATHER):
            part = first + offset
            total += tl.load(
                partials + part * partials.numel,
                mask=inside & (part < slices.value),
                other=0.0,
                cache_modifier=".cg",
            )
    return total
