"""PyTorch's route widens all the weights, and then multiplies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright.ops._gemm.vendor import apply_epilogue
from tilewright.ops._mixed.kernels.arguments import SQUARES_RUN
from tilewright.ops._mixed.packing import PACKED, unpack
from tilewright.ops._mixed.plan import EPS, FUSED_SLOTS, SLOTS

WIDENED = Candidate("torch", "widened")


def widened(group: int | None, a: Tensor, b: Tensor, bias: Any, *rest: Any) -> Tensor:
    weights = widen(b, rest[2], rest[0], a.shape[1], a.dtype, group)
    return a @ weights if bias is None else torch.addmm(bias.to(a.dtype), a, weights)


class Folded(NamedTuple):
    """The options of what is folded into a product. Each is a field of the problem too."""

    is_gated: bool = False
    activation: str | None = None
    norm_adds_one: bool = False


def fused(group: int | None, folded: Folded, *values: Any) -> Any:
    """Compute a fused call from the values of its slots."""
    a, b, _, zero, _, scale = values[: len(SLOTS)]
    sums = (a @ widen(b, scale, zero, a.shape[1], a.dtype, group)).float()
    out, *for_norm = finished(sums, folded, values)
    if not for_norm:
        return out.to(a.dtype)
    return out.to(a.dtype), for_norm[0].to(a.dtype), for_norm[1]


def finished(sums: Tensor, folded: Folded, values: Sequence[Any]) -> list[Tensor]:
    """Take a product to a fused call's results, in the product's type."""
    given = dict(zip(FUSED_SLOTS, values, strict=False))
    if given["squares"] is not None:
        mean = given["squares"].to(sums.dtype).sum(1, keepdim=True) / given["a"].shape[1]
        sums = sums * (mean + values[EPS]).rsqrt()
    if given["bias"] is not None:
        sums = sums + given["bias"]
    if folded.is_gated:
        gate, up = sums.chunk(2, 1)
        sums = apply_epilogue(gate, folded.activation) * up
    if given["residual"] is not None:
        sums = sums + given["residual"]
    if given["next_norm"] is None:
        return [sums]
    squares = torch.nn.functional.pad(sums.square(), (0, -sums.shape[1] % SQUARES_RUN))
    factor = given["next_norm"].to(sums.dtype) + folded.norm_adds_one
    return [sums, sums * factor, squares.unflatten(1, (-1, SQUARES_RUN)).sum(2)]


def widen(
    b: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    depth: int,
    dtype: torch.dtype,
    group: int | None = None,
) -> Tensor:
    """Without a `group`, the rows of `scale` share `depth` out evenly."""
    weights = (unpack(b, depth) if b.dtype is PACKED else b).to(dtype)
    if scale is None or not weights.numel():
        return weights
    scale = scale.reshape(-1, 1, scale.shape[-1] if scale.dim() else 1)
    if group and group < depth and depth % group:
        weights = torch.nn.functional.pad(weights, (0, 0, 0, -depth % group))
    grouped: Tensor = weights.unflatten(0, (scale.shape[0], -1))
    if zero is not None:
        grouped = grouped - zero.reshape(scale.shape)
    return (grouped * scale).to(dtype).flatten(0, 1)[:depth]
