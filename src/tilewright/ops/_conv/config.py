"""A convolution's configs replace the dense formulas that do not hold for it."""

from typing import Any

from tilewright._core.columns import Column, cdiv
from tilewright.ops._conv.depthwise import DEPTHWISE, SLIDING, OnDepthwise, OnSliding
from tilewright.ops._conv.families import OnHopper, OnPointer
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import FAMILIES, ByKernel, Family

KERNELS = ByKernel(OnPointer(), hopper=OnHopper(), depthwise=OnDepthwise(), sliding=OnSliding())


class ConvConfig(Config):
    """Each `problem` is an Implicit. `pack_a` stands for all the copies that the problem needs.

    A depthwise tile is `block_m` strips of `block_k` lines, by `block_n` channels. A sliding one
    is `block_n` threads, each with a strip `block_k` outputs wide and 1 / `split` of the lines.
    """

    @staticmethod
    def families() -> tuple[Family, ...]:
        return (*FAMILIES, DEPTHWISE, SLIDING)

    def sides(self, problem: Any) -> tuple[Column, Column]:
        conv = problem.source
        return problem.m, problem.n if conv.is_depthwise else self.filter_columns(conv)

    def filter_columns(self, conv: Any) -> Column:
        """Count the tiles' columns. A tile's filters are those of one group."""
        if conv.groups == 1:
            return conv.group_filters
        return conv.groups * cdiv(conv.group_filters, self.block_n) * self.block_n

    def steps(self, problem: Any) -> Column:
        return KERNELS.of(self).steps(self, problem.source)

    def stores_by_tma(self, problem: Any) -> Column:
        """No stride describes the rows of a phase."""
        return super().stores_by_tma(problem) & (problem.source.phases == 1)

    def lines(self, conv: Any) -> Column:
        """A depthwise strip's inputs span so many lines."""
        down = conv.walks[0]
        return (self.block_k - 1) * down.stride + (down.taps - 1) * down.dilation + 1

    def strips(self, conv: Any) -> Column:
        """So many sliding threads cover all the images' widths and channels."""
        n, filters, *_, width = conv.out.shape
        return n * cdiv(width, self.block_k) * filters

    def reach(self, conv: Any) -> Column:
        """A sliding strip reads so many inputs of a line."""
        return (self.block_k - 1) * conv.stride[1] + conv.weight.shape[3]

    def sliding_registers(self, conv: Any) -> Column:
        """They hold the filter, the sums under way, and the inputs of this turn and the next."""
        sums = cdiv(conv.weight.shape[2], conv.stride[0]) * self.block_k
        return conv.taps + sums + 2 * conv.stride[0] * self.reach(conv)

    def loaded_rows(self, problem: Any) -> Column:
        return self.group_rows
