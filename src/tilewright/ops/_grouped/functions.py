"""The public function."""

from torch import Tensor

from tilewright.ops._calls.custom_ops import define
from tilewright.ops._grouped.call import GroupedCall, multiply

CALLS = {"grouped_mm": GroupedCall}


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """As `torch._grouped_mm`. `offs` is int32, on the tensors' device, and has each group's end.

    [M, K] x [G, K, N] gives [M, N]: each group of rows has its own weights, and rows past the last
    group are zero. [M, K] x [K, N] gives [G, M, N]: each group sums over its own part of K.
    """
    return multiply(a, b, offs)


define(GroupedCall, "grouped_mm", grouped_mm, "Tensor a, Tensor b, Tensor offs, *")
