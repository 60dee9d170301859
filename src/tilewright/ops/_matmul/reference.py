"""Checks a product against fp64, on a lattice that touches every tile."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.vendor import add_epilogue

# Odd and under the smallest tile, so the lattice meets every tile and every position in a warp.
LATTICE_STEP = 15
FULL_EXTENT = 128  # axes up to this long are checked whole
BLOCK = 1024  # the reference is computed in blocks of this side, to bound its memory
# Error allowed, in units of the output type's epsilon. PyTorch's routes round several times.
ROUNDINGS = 4
# ... and for accumulating, as a share of the sums' typical size.
SUM_TOLERANCE = {"16-bit": 2**-9, "tf32": 2**-7, "fp32": 2**-13}


def find_fault(
    problem: Matmul, tensors: dict[str, Tensor], alpha: float, beta: float
) -> str | None:
    """`tensors` are three-dimensional, and named as the problem's operands are."""
    out = tensors["out"]
    limits = torch.finfo(out.dtype)
    wrong = torch.zeros((), dtype=torch.int64, device=out.device)
    for where in _blocks(problem):
        batches, rows, cols = where
        linear = alpha * _product(tensors["a"][batches, rows], tensors["b"][batches, :, cols])
        scale = linear.nan_to_num(0, 0, 0).abs().mean()
        if "bias" in tensors:
            linear += beta * tensors["bias"][where].double()
        residual = tensors["residual"][where].double() if "residual" in tensors else None
        expected = add_epilogue(linear.clone(), problem.activation, residual)
        allowed = ROUNDINGS * limits.eps * (linear.abs() + expected.abs() + scale) + limits.tiny
        allowed += SUM_TOLERANCE[problem.precision] * scale
        # Where the true value is NaN or out of range, there is nothing to compare.
        comparable = linear.abs() + expected.abs() < limits.max
        wrong += (comparable & ~((out[where].double() - expected).abs() <= allowed)).sum()
    count = int(wrong)
    return f"{count} checked elements differ from the fp64 reference" if count else None


def _product(a: Tensor, b: Tensor) -> Tensor:
    (batch, rows, depth), cols = a.shape, b.shape[2]
    total = torch.zeros(batch, rows, cols, dtype=torch.float64, device=a.device)
    step = max(4 * BLOCK * BLOCK // (batch * max(rows, cols)), 1)
    for k in range(0, depth, step):
        total.baddbmm_(a[:, :, k : k + step].double(), b[:, k : k + step].double())
    return total


def _blocks(problem: Matmul) -> Iterator[tuple[slice, slice, slice]]:
    for rows, cols in product(_lattice(problem.m), _lattice(problem.n)):
        area = len(range(problem.m)[rows]) * len(range(problem.n)[cols])
        together = BLOCK * BLOCK // area
        for batch in range(0, problem.batch, together):
            yield slice(batch, batch + together), rows, cols


def _lattice(extent: int) -> list[slice]:
    """Ends on the last index, where masks go wrong."""
    step = 1 if extent <= FULL_EXTENT else LATTICE_STEP
    starts = range((extent - 1) % step, extent, BLOCK * step)
    return [slice(start, start + BLOCK * step, step) for start in starts]
