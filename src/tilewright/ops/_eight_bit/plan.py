"""The dense kernels' launches, with scales."""

from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._matmul.kernels.arguments import SCALE_BLOCK, Scales, Tiling
from tilewright.ops._matmul.plan import OUT, Planner

SCALE_A, SCALE_B = OUT + 1, OUT + 2


class EightBitPlanner(Planner):
    problem: EightBit

    def _scales(self) -> Scales:
        problem = self.problem
        scales = ((SCALE_A, problem.scale_a), (SCALE_B, problem.scale_b))
        a, b = (
            self._matrix(slot, scale) if scale and problem.by_block else self._addend(slot, scale)
            for slot, scale in scales
        )
        return Scales(a, b, problem.by_block, problem.promotes)

    def _tiling(self) -> Tiling:
        tiling = super()._tiling()._replace(bias_first=False, bias_added=True)
        if self.problem.promotes and tiling.block_n == 2 * SCALE_BLOCK:
            return tiling._replace(widths=(SCALE_BLOCK, SCALE_BLOCK))
        return tiling
