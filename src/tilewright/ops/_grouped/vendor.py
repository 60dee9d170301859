"""PyTorch's routes take the slots' values, and read bad tables as the kernels do."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch import kernels as torch_kernels
from tilewright._torch.machinery import no_autocast
from tilewright.ops._gemm.eight_bit import widened
from tilewright.ops._grouped.problem import Grouped

GROUPED_MM = Candidate("torch", "grouped_mm")
LOOP = Candidate("torch", "loop")
MAX_GROUPS = 1023


def is_native(problem: Grouped, device: Device) -> bool:
    """Elsewhere, `torch._grouped_mm` refuses the problem or loops on the host itself."""
    if device.interpreted or device.capability // 10 not in (9, 10) or problem.alignment:
        return False
    a, b = problem.a, problem.b
    if problem.along_k:  # it stops the process if a group along contiguous memory is not aligned
        is_readable = a.transposed.has_whole_vectors and b.has_whole_vectors
    else:
        is_readable = a.has_whole_vectors and (
            b.has_whole_vectors or b.transposed.has_whole_vectors
        )
    is_regular = all(max(o.strides[1:]) >= o.shape[1 + (o.strides[2] == 1)] for o in (a, b)) and (
        problem.along_k or b.strides[0] > 0
    )
    is_regular &= problem.out.has_whole_vectors and problem.groups <= MAX_GROUPS
    return a.dtype == "bf16" and is_readable and is_regular and torch_kernels.has("grouped_mm")


def native(a: Tensor, b: Tensor, _: None, __: None, out: Any, offs: Tensor, *rest: None) -> Tensor:
    """PyTorch trusts the offsets, and leaves what no group covers as the allocator had it."""
    along_k = b.dim() == 2
    ends = offs.clamp(0, a.shape[along_k]).cummax(0).values
    result: Tensor = torch_kernels.grouped_mm(a, b, ends)
    if along_k:
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return result.masked_fill_(is_empty[:, None, None], 0)
    return result.masked_fill_(torch.arange(len(a), device=a.device)[:, None] >= ends[-1], 0)


def looped(a: Tensor, b: Tensor, _: None, __: None, out: Any, offs: Tensor, *rest: None) -> Tensor:
    """This reads the offsets on the host."""
    if b.dim() == 2:
        parts = [a[:, span] @ b[span] for span in spans(None, offs, len(b))]
        return torch.stack(parts) if parts else a.new_zeros(0, len(a), b.shape[1])
    ends = _ends(offs, len(a))
    parts = [a[start:end] @ w for w, (start, end) in zip(b, pairwise(ends), strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[2])])


def looped_eight_bit(
    dtype: torch.dtype, by_block: bool, a: Tensor, b: Tensor, *rest: Any
) -> Tensor:
    ends, parts = _ends(rest[3], len(a)), []
    scale_a, scale_b = scale_views(by_block, len(b), *rest[4:])
    for group, (start, end) in enumerate(pairwise(ends)):
        of_a = None if scale_a is None else scale_a.expand(len(a), -1)[start:end]
        of_b = None if scale_b is None else scale_b[group]
        parts.append(widened(dtype, by_block, a[start:end], b[group], None, None, None, of_a, of_b))
    return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[2], dtype=dtype)])


def scale_views(by_block: bool, groups: int, scale_a: Any, scale_b: Any) -> tuple[Any, Any]:
    """Unless they go by block, they are seen as [M or 1, 1] and [G, 1, N or 1]."""
    if by_block:
        return scale_a, scale_b
    of_a = None if scale_a is None else scale_a.view(scale_a.numel(), 1)
    return of_a, None if scale_b is None else scale_b.view(groups, 1, prod(scale_b.shape[1:]))


def _ends(offs: Tensor, rows: int) -> list[int]:
    return [*accumulate((min(end, rows) for end in offs.tolist()), max, initial=0)]


def looped_contiguous(gathered: str | None, a: Tensor, b: Tensor, *values: Any) -> Tensor:
    _, residual, out, table, starts, gather = values
    with torch.no_grad(), no_autocast():
        if b.dim() == 3:
            rows = gather if gathered else torch.arange(len(table), device=a.device)
            result, is_real = torch.zeros_like(out), (rows >= 0) & (rows < len(a))
            for group, weights in enumerate(b):
                ours = is_real & (table == group)
                result[ours] = (a[rows[ours]] @ weights).to(out.dtype)
            return out.copy_(result)  # type: ignore[no-any-return]
        sums = [
            x.float() @ y.float() for x, y in gather_along_k(gathered, a, b, table, starts, gather)
        ]
        for group, total in enumerate(sums):
            out[group] = total if residual is None else total + residual[group]
        return out  # type: ignore[no-any-return]


def gather_along_k(
    gathered: str | None, a: Tensor, b: Tensor, ends: Tensor, starts: Any, gather: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """This yields each group's two factors."""
    for span in spans(starts, ends, len(b) if gathered != "b" else a.shape[1]):
        if gathered is None:
            yield a[:, span], b[span]
            continue
        found = gather[span]
        is_real = (found >= 0) & (found < (a.shape[1] if gathered == "a" else len(b)))
        if gathered == "a":
            yield a[:, found[is_real]], b[span][is_real]
        else:
            yield a[:, span][:, is_real], b[found[is_real]]


def spans(starts: Tensor | None, ends: Tensor, extent: int) -> list[slice]:
    lasts = ends.clamp(0, extent).tolist()
    firsts = [0, *lasts][:-1] if starts is None else starts.clamp(0, extent).tolist()
    return [slice(first, last) for first, last in zip(firsts, lasts, strict=True)]
