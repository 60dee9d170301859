"""The 8-bit launches are the dense kernels', with scales."""

from tilewright.ops._gemm.kernels.arguments import Matrix
from tilewright.ops._gemm.kernels.steps import ColumnVector
from tilewright.ops._gemm.plan import OUT
from tilewright.ops._gemm.scaled_plan import ScaledPlanner

SCALE_A, SCALE_B = OUT + 1, OUT + 2


class EightBitPlanner(ScaledPlanner):
    scale_slots = (SCALE_A, SCALE_B)

    def _early_bias(self, bias: Matrix) -> ColumnVector:
        """The sums cannot start from it, as the scales come first."""
        return ColumnVector(bias, adds=True)
