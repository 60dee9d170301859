"""A product is checked against fp64, on a lattice that touches every tile."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product

import torch
from torch import Tensor

from tilewright.ops._gemm.vendor import apply_epilogue

# Odd and under the smallest tile, so the lattice meets every tile and every position in a warp.
LATTICE_STEP = 15
FULL_EXTENT = 128  # axes up to this long are checked whole
BLOCK = 1024  # the reference is computed in blocks of this side, to bound its memory
# Error allowed, in units of the output type's epsilon. PyTorch's routes round several times.
ROUNDINGS = 4
# ... and for accumulating, as a share of the sums' typical size.
SUM_TOLERANCE = {"16-bit": 2**-9, "tf32": 2**-7, "fp32": 2**-13}

# Takes slices of the batch, the rows and the columns, and gives that part of a product in fp64.
Sums = Callable[[slice, slice, slice], Tensor]


def compare(
    tensors: Mapping[str, Tensor],
    sums: Sums,
    tolerance: float,
    activation: str | None = None,
    beta: float = 1,
) -> str | None:
    """Of `tensors`, this reads "out", and "bias" and "residual" if they are there."""
    out = tensors["out"]
    limits = torch.finfo(out.dtype if out.is_floating_point() else torch.float64)
    wrong = torch.zeros((), dtype=torch.int64, device=out.device)
    for where in _blocks(*out.shape):
        linear = sums(*where)
        scale = linear.nan_to_num(0, 0, 0).abs().mean()
        if "bias" in tensors:
            linear += beta * tensors["bias"].expand_as(out)[where].double()
        residual = tensors["residual"][where].double() if "residual" in tensors else None
        expected = apply_epilogue(linear, activation, residual)
        allowed = ROUNDINGS * limits.eps * (linear.abs() + expected.abs() + scale) + limits.tiny
        allowed += tolerance * scale
        # Where the true value is NaN or out of range, there is nothing to compare.
        largest = limits.max if out.is_floating_point() else torch.iinfo(out.dtype).max
        comparable = linear.abs() + expected.abs() < largest
        wrong += (comparable & ~((out[where].double() - expected).abs() <= allowed)).sum()
    count = int(wrong)
    return f"{count} checked elements differ from the fp64 reference" if count else None


def compare_whole(result: Tensor, exact: Tensor, tolerance: float) -> str | None:
    """Compare with a matrix that has been computed in full."""
    return compare({"out": result[None]}, lambda *place: exact[None][place], tolerance)


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    (batch, rows, depth), cols = a.shape, b.shape[2]
    total = torch.zeros(batch, rows, cols, dtype=torch.float64, device=a.device)
    step = max(4 * BLOCK * BLOCK // (batch * max(rows, cols)), 1)
    for k in range(0, depth, step):
        total.baddbmm_(a[:, :, k : k + step].double(), b[:, k : k + step].double())
    return total


def _blocks(batches: int, m: int, n: int) -> Iterator[tuple[slice, slice, slice]]:
    for rows, cols in product(_lattice(m), _lattice(n)):
        area = len(range(m)[rows]) * len(range(n)[cols])
        together = BLOCK * BLOCK // area
        for batch in range(0, batches, together):
            yield slice(batch, batch + together), rows, cols


def _lattice(extent: int) -> list[slice]:
    """The lattice ends on the last index, where masks go wrong."""
    step = 1 if extent <= FULL_EXTENT else LATTICE_STEP
    starts = range((extent - 1) % step, extent, BLOCK * step)
    return [slice(start, start + BLOCK * step, step) for start in starts]
