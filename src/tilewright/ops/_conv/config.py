"""A convolution's configs replace the dense formulas that do not hold for it."""

from dataclasses import replace
from typing import Any

from tilewright._core.columns import Column, cdiv, pick
from tilewright.ops._conv.packing import packing
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import FAMILIES, Family

DEPTHWISE = Family("depthwise", "depthwise", by_pointer=True)
DEPTHWISE_ACROSS = replace(DEPTHWISE, name="depthwise_across", runs_across=True)


class ConvConfig(Config):
    """Each `problem` is an Implicit. `pack_a` stands for all the copies that the problem needs.

    A depthwise tile is `block_m` strips of `block_k` outputs, by `block_n` channels.
    """

    @staticmethod
    def families() -> tuple[Family, ...]:
        return (*FAMILIES, DEPTHWISE, DEPTHWISE_ACROSS)

    def steps(self, problem: Any) -> Column:
        """TMA reads one tap at a time, and fills the last step of each up with zeros."""
        packed = packing(problem.source).conv
        depth = pick(self.pack_a > 0, packed.taps * packed.channels, problem.k)
        by_tap = packed.taps * cdiv(packed.channels, self.block_k)
        return pick(self.family.by_pointer, cdiv(depth, self.block_k), by_tap)

    def along_strip(self, pair: Any) -> Column:
        """`pair` has a value for down the image, and one for across it."""
        return pick(self.family.runs_across, pair[1], pair[0])

    def strip_reach(self, conv: Any) -> Column:
        """A depthwise strip's inputs span so many places."""
        taps, stride, dilation = map(
            self.along_strip, (conv.weight.shape[2:], conv.stride, conv.dilation)
        )
        return (self.block_k - 1) * stride + (taps - 1) * dilation + 1

    def loaded_rows(self, problem: Any) -> Column:
        return self.group_rows
