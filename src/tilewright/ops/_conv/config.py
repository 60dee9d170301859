"""A convolution's configs replace the dense formulas that do not hold for it."""

from typing import Any

from tilewright._core.columns import Column, cdiv, pick
from tilewright.ops._conv.families import DEPTHWISE, SLIDING
from tilewright.ops._conv.packing import packing
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import FAMILIES, Family, Pointer


class ConvConfig(Config):
    """Each `problem` is an Implicit. `pack_a` stands for all the copies that the problem needs.

    A depthwise tile is `block_m` strips of `block_k` lines, by `block_n` channels. A sliding one
    is `block_n` threads, each with a strip `block_k` outputs wide and 1 / `split` of the lines.
    """

    @staticmethod
    def families() -> tuple[Family, ...]:
        return (*FAMILIES, DEPTHWISE, SLIDING)

    def steps(self, problem: Any) -> Column:
        """TMA reads one tap at a time, and fills the last step of each up with zeros."""
        packed = packing(problem.source).conv
        depth = pick(self.pack_a > 0, packed.taps * packed.channels, problem.k)
        by_tap = packed.taps * cdiv(packed.channels, self.block_k)
        return pick(self.family.is_a(Pointer), cdiv(depth, self.block_k), by_tap)

    def lines(self, conv: Any) -> Column:
        """A depthwise strip's inputs span so many lines."""
        tall = conv.weight.shape[2]
        return (self.block_k - 1) * conv.stride[0] + (tall - 1) * conv.dilation[0] + 1

    def strips(self, conv: Any) -> Column:
        """So many sliding threads cover all the images' widths and channels."""
        n, filters, _, width = conv.out.shape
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
