"""`grouped_mm` is the public grouped product."""

from torch import Tensor

from tilewright.ops._framework.dispatch import define
from tilewright.ops._grouped.call import GroupedCall, multiply


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """This follows `torch._grouped_mm`. `offs` is int32, on the same device, with each group's end.

    [M, K] x [G, K, N] gives [M, N]: each group of rows has its own weights, and rows past the last
    group are zero. [M, K] x [K, N] gives [G, M, N]: each group sums over its own part of K.
    """
    return multiply(a, b, offs)


define(GroupedCall, grouped_mm)
