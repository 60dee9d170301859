"""The dense product's Hopper kernel may swap its operands, and narrow its wgmma to any tile."""

from tilewright._core.columns import Column, pick
from tilewright._core.device import Device
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._matmul.slicing import fixed_block_k, fixed_slices

NARROWED_ROW_BYTES = 128  # TMA lays a longer row out in parts, a power of two of rows apart


class DenseConfig(Config):
    def sides(self, problem: Matmul) -> tuple[Column, Column]:
        swaps = self.swap > 0
        return pick(swaps, problem.n, problem.m), pick(swaps, problem.m, problem.n)

    def may_narrow(self, problem: Matmul) -> Column:
        has_one_part = (2 * self.block_k == NARROWED_ROW_BYTES) & (problem.a.item_bytes == 2)
        return self._reads_b_along_k(problem) & has_one_part

    def pieces(self, problem: Matmul) -> Column:
        """Along N, a piece of under 128 bytes a row costs about as much as one more."""
        is_short = pick(self._reads_b_along_k(problem), 0, self.block_n % 64 > 0)
        return pick(self.may_narrow(problem), 1, super().pieces(problem) + is_short)

    def sums_in_fixed_order(self, problem: Matmul, device: Device) -> Column:
        slices = fixed_slices(problem)
        if slices == 1:
            return super().sums_in_fixed_order(problem, device)
        return self.family.sums_in_slices(self, slices, fixed_block_k(problem, device))

    def _reads_b_along_k(self, problem: Matmul) -> Column:
        unswapped = (self.pack_b > 0) | problem.b.transposed.has_aligned_rows
        return pick(self.swap > 0, problem.a.has_aligned_rows, unswapped)
