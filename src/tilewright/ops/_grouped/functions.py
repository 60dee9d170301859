"""`grouped_mm` is the public grouped product."""

import torch
from torch import Tensor

from tilewright.ops._framework.dispatch import define
from tilewright.ops._grouped.call import GroupedCall, multiply


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    *,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """This follows `torch._grouped_mm`. `offs` is int32, on the same device, with each group's end.

    [M, K] x [G, K, N] gives [M, N]: each group of rows has its own weights, and rows past the last
    group are zero. [M, K] x [K, N] gives [G, M, N]: each group sums over its own part of K.

    The first form also takes fp8 or int8. The scales and `out_dtype` are then those of `scaled_mm`
    or `int8_mm`, with a leading [G] on `scale_b`.
    """
    return multiply(a, b, offs, scale_a, scale_b, out_dtype)


define(GroupedCall, grouped_mm)
