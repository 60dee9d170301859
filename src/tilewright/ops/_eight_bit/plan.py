"""The 8-bit launches are the dense kernels', with scales."""

from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._gemm.kernels.arguments import Scales, Tiling
from tilewright.ops._gemm.plan import OUT, Planner

SCALE_A, SCALE_B = OUT + 1, OUT + 2


class EightBitPlanner(Planner):
    problem: EightBit

    def _scales(self) -> Scales:
        return self._eight_bit_scales(SCALE_A, SCALE_B)

    def _adds_bias_itself(self) -> bool:
        """The Hopper kernel adds it with the scales."""
        return bool(self.config.family.is_specialised)

    def _tiling(self) -> Tiling:
        return self._eight_bit_tiling(super()._tiling()._replace(bias_first=False))
