"""Compares two results of a kernel, allowing for rounding."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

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
TELLING = 100
MAX_PARTIAL_SUMS = 2**22  # elements, which are compared in one piece


class Gap(NamedTuple):
    """The size of the difference between two tensors."""

    elements: int
    beyond_tolerance: int  # of the elements
    largest: float  # infinite if only one side of an element is finite
    rms: float
    largest_value: float  # among the elements' smaller sides

    def __str__(self) -> str:
        share = f"in {self.beyond_tolerance} of {self.elements} elements"
        return f"{share}, by up to {self.largest:.3g} where values reach {self.largest_value:.3g}"


def tolerance(output: torch.dtype, involved: Iterable[torch.dtype], has_atomics: bool) -> float:
    """Give the relative error that rounding may explain.

    A kernel that is given 16-bit tensors may well round to 16 bits on the way to any result.
    """
    coarsest = max(TOLERANCES.get(dtype, TOLERANCES[torch.bfloat16]) for dtype in involved)
    own = TOLERANCES.get(output, EIGHT_BIT_TOLERANCE)
    return max(coarsest, own * (ATOMICS_FACTOR if has_atomics and output.itemsize == 2 else 1))


def relate(ours: Tensor, theirs: Tensor, start: Tensor, allowed: float) -> Relation:
    """Compare two tensors that both began as `start`, on the device of `theirs`."""
    findings = []
    for a, b, before in _in_pieces(theirs.device, ours, theirs, start):
        a_wrote, b_wrote = (_bits(x) != _bits(before) for x in (a, b))
        differs = _bits(a) != _bits(b)
        if a.is_floating_point():
            differs &= ~_close(a, b, a_wrote | b_wrote, allowed)
        findings.append(torch.stack([(differs & a_wrote).any(), (differs & b_wrote).any()]))
    ours_stands_out, theirs_stands_out = torch.stack(findings).any(dim=0).tolist()
    if ours_stands_out:
        return Relation.DIFFERENT if theirs_stands_out else Relation.WHOLE
    return Relation.PART if theirs_stands_out else Relation.SAME


def are_partial_sums(ours: Tensor, theirs: Tensor, start: Tensor, allowed: float) -> bool:
    """Whether both began as zeros, and each slot of one sums a run of the other's slots.

    Programs often leave a sum each for the caller to add up, and a larger tile means fewer of them.
    Equal totals would not show that: a softmax of too few columns sums to 1 as well.
    """
    is_comparable = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and ours.dim()
    if not is_comparable or not ours.is_floating_point() or ours.numel() > MAX_PARTIAL_SUMS:
        return False
    if start.any():
        return False
    few, many = sorted((ours.to(theirs.device), theirs), key=lambda x: int(x.count_nonzero()))
    slots = many.shape[-1]
    for length in (2 << power for power in range((slots - 1).bit_length())):
        runs = functional.pad(many.double(), (0, -slots % length)).unflatten(-1, (-1, length))
        sums = functional.pad(runs.sum(-1), (0, slots - runs.shape[-2]))
        if _is_telling(runs, few, sums) and _close(few, sums, sums != 0, allowed).all():
            return bool(sums.isfinite().all())
    return False


def _is_telling(runs: Tensor, found: Tensor, sums: Tensor) -> bool:
    """Runs of equal values cannot tell their sums from values that are merely scaled up.

    So a run's values must be far apart, or else far further apart than `found` is from the sums.
    """
    pairs = runs[..., :2]
    spread = (pairs[..., 0] - pairs[..., 1]).abs() * (pairs != 0).all(-1)
    doubt = (found - sums).norm() + torch.finfo(found.dtype).eps * sums.norm()
    return bool((spread > pairs.abs().sum(-1) / 2).any() or spread.norm() > TELLING * doubt)


def are_identical(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    return all(torch.equal(_bits(a), _bits(b)) for a, b in _in_pieces(theirs.device, ours, theirs))


def gap(ours: Tensor, theirs: Tensor, allowed: float) -> Gap:
    """Measure how far apart two tensors are."""
    pairs = ((a.double(), b.double()) for a, b in _in_pieces(theirs.device, ours, theirs))
    return _gap_of(pairs, allowed if ours.dtype.to_real().is_floating_point else 0)


def second_difference(low: Tensor, middle: Tensor, high: Tensor) -> Gap:
    """Measure `low + high - 2 * middle`, which is zero if the three lie on a line."""
    triples = _in_pieces(high.device, low, middle, high)
    return _gap_of(((a.double() + c.double(), 2 * b.double()) for a, b, c in triples), 0)


@cache
def warm_up(where: torch.device, dtypes: frozenset[torch.dtype]) -> None:
    """Load the kernels that comparisons use."""
    digest(sample := torch.zeros(2**14, dtype=torch.uint8, device=where))
    torch.equal(sample, sample.clone())
    for dtype in dtypes & TOLERANCES.keys():
        zeros = sample.view(dtype)
        relate(zeros, zeros, zeros, allowed=0)


def _in_pieces(where: torch.device, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Cut tensors of one shape into real pieces, whose temporaries fit on the device."""
    room = free_bytes(where, PIECE_ELEMENTS * PIECE_BYTES_PER_ELEMENT)
    limit = int(max(min(room / PIECE_BYTES_PER_ELEMENT, PIECE_ELEMENTS), 2**14))
    views = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]
    for parts in zip(*(pieces(view, limit) for view in views), strict=True):
        yield [part.to(where) for part in parts]


def _gap_of(pairs: Iterable[tuple[Tensor, Tensor]], allowed: float) -> Gap:
    elements, beyond, largest, squares, largest_value = 0, 0, 0.0, 0.0, 0.0
    for a, b in pairs:
        is_equal = (a == b) | (a.isnan() & b.isnan())
        apart = (a - b).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(is_equal, 0)
        elements += a.numel()
        beyond += int((~is_equal & ~_close(a, b, torch.ones_like(is_equal), allowed)).sum())
        largest, squares = max(largest, float(apart.max())), squares + float(apart.square_().sum())
        size = torch.minimum(a.abs(), b.abs()).nan_to_num_(0, 0)
        largest_value = max(largest_value, float(size.max()))
    return Gap(elements, beyond, largest, math.sqrt(squares / elements), largest_value)


def _close(a: Tensor, b: Tensor, written: Tensor, allowed: float) -> Tensor:
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    a, b = a.to(wide), b.to(wide)
    # The smaller of the two, so that one side's garbage cannot widen the margin.
    size = torch.minimum(a.abs(), b.abs()).nan_to_num_(0, 0)
    typical = (size * written).sum() / written.sum()
    return ((a - b).abs_() <= size.add_(typical).mul_(allowed)) | (a.isnan() & b.isnan())


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(BITS[tensor.element_size()])
