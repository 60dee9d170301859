"""PyTorch's route widens all the weights, and then multiplies."""

from typing import Any

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright.ops._mixed.packing import PACKED, unpack

WIDENED = Candidate("torch", "widened")


def widened(group: int | None, a: Tensor, b: Tensor, bias: Any, *rest: Any) -> Tensor:
    weights = widen(b, rest[2], rest[0], a.shape[1], a.dtype, group)
    return a @ weights if bias is None else torch.addmm(bias.to(a.dtype), a, weights)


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
