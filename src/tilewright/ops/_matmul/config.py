"""The dense product's Hopper kernel may swap its operands, and narrow its wgmma to any tile."""

from tilewright._core.columns import Column, pick
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.problem import Matmul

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

    def _reads_b_along_k(self, problem: Matmul) -> Column:
        unswapped = (self.pack_b > 0) | problem.b.transposed.has_aligned_rows
        return pick(self.swap > 0, problem.a.has_aligned_rows, unswapped)
