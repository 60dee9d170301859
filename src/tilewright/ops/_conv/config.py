"""A convolution's configs replace the dense formulas that do not hold for it."""

from typing import Any

from tilewright._core.columns import Column, cdiv, pick
from tilewright.ops._conv.packing import packing
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import FAMILIES, Family

DEPTHWISE = Family("depthwise", "depthwise", by_pointer=True)


class ConvConfig(Config):
    """Each `problem` is an Implicit. `pack_a` stands for all the copies that the problem needs.

    A depthwise tile is `block_m` strips of `block_k` lines, by `block_n` channels.
    """

    @staticmethod
    def families() -> tuple[Family, ...]:
        return (*FAMILIES, DEPTHWISE)

    def steps(self, problem: Any) -> Column:
        """TMA reads one tap at a time, and fills the last step of each up with zeros."""
        packed = packing(problem.source).conv
        depth = pick(self.pack_a > 0, packed.taps * packed.channels, problem.k)
        by_tap = packed.taps * cdiv(packed.channels, self.block_k)
        return pick(self.family.by_pointer, cdiv(depth, self.block_k), by_tap)

    def loaded_rows(self, problem: Any) -> Column:
        return self.group_rows
