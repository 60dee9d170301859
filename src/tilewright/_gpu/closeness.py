"""Compares two results of a kernel, allowing for rounding."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from tilewright._core.search.agreement import Relation
from tilewright._gpu.capacity import free_bytes
from tilewright._gpu.snapshot import digest, pieces

# Of an element's size plus the typical element's. Each is some units in the last place: another
# tile sums in another order, and fp32 kernels multiply in TF32 unless told otherwise.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
EIGHT_BIT_TOLERANCE = 0.3
ATOMICS_FACTOR = 5  # a 16-bit atomic rounds after every term
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PIECE_ELEMENTS = 2**23
PIECE_BYTES_PER_ELEMENT = 64  # all the temporaries of a comparison


def tolerance(output: torch.dtype, involved: Iterable[torch.dtype], has_atomics: bool) -> float:
    """Give the relative error that rounding may explain.

    A kernel that is given 16-bit tensors may well round to 16 bits on the way to any result.
    """
    coarsest = max(TOLERANCES.get(dtype, TOLERANCES[torch.bfloat16]) for dtype in involved)
    own = TOLERANCES.get(output, EIGHT_BIT_TOLERANCE)
    return max(coarsest, own * (ATOMICS_FACTOR if has_atomics and output.itemsize == 2 else 1))


def relate(ours: Tensor, theirs: Tensor, start: Tensor, allowed: float) -> Relation:
    """Compare two tensors that both began as `start`, on the device of `theirs`."""
    room = free_bytes(theirs.device, PIECE_ELEMENTS * PIECE_BYTES_PER_ELEMENT)
    limit = int(max(min(room / PIECE_BYTES_PER_ELEMENT, PIECE_ELEMENTS), 2**14))
    views = (ours, theirs, start)
    if theirs.is_complex():
        views = tuple(map(torch.view_as_real, views))  # type: ignore[assignment]
    findings = []
    for parts in zip(*(pieces(view, limit) for view in views), strict=True):
        a, b, before = (part.to(theirs.device) for part in parts)
        a_wrote, b_wrote = (_bits(x) != _bits(before) for x in (a, b))
        differs = _bits(a) != _bits(b)
        if a.is_floating_point():
            differs &= ~_close(a, b, a_wrote | b_wrote, allowed)
        findings.append(torch.stack([(differs & a_wrote).any(), (differs & b_wrote).any()]))
    ours_stands_out, theirs_stands_out = torch.stack(findings).any(dim=0).tolist()
    if ours_stands_out:
        return Relation.DIFFERENT if theirs_stands_out else Relation.WHOLE
    return Relation.PART if theirs_stands_out else Relation.SAME


@cache
def warm_up(where: torch.device, dtypes: frozenset[torch.dtype]) -> None:
    """Load the kernels that comparisons use."""
    digest(sample := torch.zeros(2**14, dtype=torch.uint8, device=where))
    torch.equal(sample, sample.clone())
    for dtype in dtypes & TOLERANCES.keys():
        zeros = sample.view(dtype)
        relate(zeros, zeros, zeros, allowed=0)


def _close(a: Tensor, b: Tensor, written: Tensor, allowed: float) -> Tensor:
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    a, b = a.to(wide), b.to(wide)
    # The smaller of the two, so that one side's garbage cannot widen the margin.
    size = torch.minimum(a.abs(), b.abs()).nan_to_num_(0, 0)
    typical = (size * written).sum() / written.sum()
    return ((a - b).abs_() <= size.add_(typical).mul_(allowed)) | (a.isnan() & b.isnan())


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(BITS[tensor.element_size()])
