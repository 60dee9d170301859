"""A `ScaledPlanner` adds the scales of 8-bit inputs to the common launches."""

from math import gcd
from typing import Any

from tilewright.ops._gemm.kernels.arguments import ABSENT, SCALE_BLOCK, Matrix, Scales, Tiling
from tilewright.ops._gemm.plan import Planner

SCALE_BYTES = 4


class ScaledPlanner(Planner):
    problem: Any  # a Matmul with `scale_a`, `scale_b`, `by_block` and `promotes`
    scale_slots: tuple[int, int]

    def _scales(self) -> Scales:
        problem, (slot_a, slot_b) = self.problem, self.scale_slots
        if not problem.by_block:
            return Scales(promotes=problem.promotes)
        a, b = self._matrix(slot_a, problem.scale_a), self._matrix(slot_b, problem.scale_b)
        return Scales(a, b, by_block=True, promotes=problem.promotes)

    def _factors(self) -> tuple[Matrix, Matrix]:
        problem, (slot_a, slot_b) = self.problem, self.scale_slots
        if problem.by_block:
            return ABSENT, ABSENT
        return self._addend(slot_a, problem.scale_a), self._addend(slot_b, problem.scale_b)

    def _tiling(self) -> Tiling:
        problem, tiling = self.problem, super()._tiling()
        if problem.promotes and tiling.block_n == 2 * SCALE_BLOCK:
            tiling = tiling._replace(widths=(SCALE_BLOCK, SCALE_BLOCK))
        if not problem.by_block:
            return tiling
        strips = tiling.block_n // gcd(tiling.block_n, SCALE_BLOCK)
        scale_bytes = tiling.stages * (tiling.block_m + strips) * SCALE_BYTES
        spare_bytes = self.device.smem_bytes - self.config.smem_bytes(problem, self.device)
        if scale_bytes > spare_bytes:  # better than giving up a stage
            tiling = tiling._replace(chunk=tiling.chunk // 2, buffers=2)
        return tiling
