"""A `WeightGradient` is that gradient as plain data."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from tilewright._core.columns import cdiv
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv.packing import dense_copy, packing
from tilewright.ops._conv.problem import Conv, Images, Implicit
from tilewright.ops._gemm.problem import Operand

CHANNEL_RUN = 64  # TMA brings so many channels of one tap at a time, which is a wgmma's height


@dataclass(frozen=True)
class WeightGradient(Conv):
    """Has the convolution's fields. `weight` is the result, and `out` the gradient that comes."""

    @property
    def name(self) -> str:
        return f"weight gradient of {super().name}"

    @property
    def padded_channels(self) -> int:
        """Count the rows that the Hopper kernel has for each tap, after any copy of `x`."""
        return int(cdiv(packing(self).conv.group_channels, CHANNEL_RUN) * CHANNEL_RUN)

    @property
    def out_copy(self) -> Images | None:
        """Give the copy of `out` that TMA needs, if it does."""
        if self.out.is_aligned and self.out.as_matrix:
            return None
        vector = VECTOR_BYTES // self.out.item_bytes
        return dense_copy(self.out, cdiv(self.out.shape[1], vector) * vector)

    @cached_property
    def product(self) -> "ByPixel":
        m, n, k = prod(self.weight.shape[1:]), self.weight.shape[0], self.pixels
        dtype = self.x.dtype
        pitches = [cdiv(side, VECTOR_BYTES) * VECTOR_BYTES for side in (m, n)]
        return ByPixel(
            Operand.of(dtype, (1, m, k), (0, 1, pitches[0])),
            Operand.of(dtype, (1, k, n), (0, pitches[1], 1)),
            Operand.dense(dtype, (1, m, n), column_major=True),
            tf32=self.tf32,
            wide_index=self.needs_wide_index,
            source=self,
        )


@dataclass(frozen=True)
class ByPixel(Implicit):
    """Has a row for each channel of each tap, a column for each filter, and the pixels as K."""

    source: WeightGradient = field(kw_only=True)
