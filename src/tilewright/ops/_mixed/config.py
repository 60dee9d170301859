"""A tile's rows are weights here, and its columns inputs, so some dense formulas do not hold."""

from typing import Any

import numpy as np

from tilewright._core.columns import Column, least, most, nearest_int, pick
from tilewright._core.device import Device
from tilewright.ops._gemm.config import HANDOVER_CLOCKS, Config
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._mixed.families import KERNELS

STREAMED_BYTES_PER_CLOCK = 24  # of weights, that an SM can fetch and widen


class MixedConfig(Config):
    """Each `problem` is a Swapped."""

    def weight_bytes(self, problem: Any) -> Column:
        return self.block_m * self.block_k * problem.source.bits // 8

    def span(self, problem: Any) -> Column:
        """This many weights along K share a scale, wherever a step starts."""
        return np.gcd(self.block_k, problem.source.group)

    def weight_rows(self, problem: Any) -> Column:
        """Count a warpgroup's rows of one weight. For a gate, it has as many of a second."""
        return self.group_rows // (1 + problem.source.is_gated)

    def zero_rows(self, problem: Any) -> Column:
        """A warpgroup's tile of zero points has a step's groups, and at least TMA's 128 bytes."""
        row_bytes = self.weight_rows(problem) * problem.source.zero.item_bytes
        return most(self.block_k // self.span(problem), 128 // row_bytes)

    def stage_bytes(self, problem: Any) -> Column:
        total = self.weight_bytes(problem) + self.block_n * self.block_k * problem.b.item_bytes
        if not problem.source.group:
            return total
        if zero := problem.source.zero:
            total = total + self.block_m * self.zero_rows(problem) * zero.item_bytes
        scale_rows = self.block_k // self.span(problem)
        return total + self.block_m * scale_rows * problem.source.scale.item_bytes

    def handover_steps(self, problem: Any) -> Column:
        area = self.block_m * self.block_n
        step_clocks = most(
            area * self.block_k / 2048, self.weight_bytes(problem) / STREAMED_BYTES_PER_CLOCK
        )
        return nearest_int((HANDOVER_CLOCKS + area * PARTIAL_BYTES / 48) / step_clocks)

    def chunk(self, problem: Any) -> Column:
        """The widest tile has room for a third stage only if it stores in small chunks."""
        is_widest = (self.block_n == 256) & (self.groups > 1)
        return least(pick(is_widest, 2048, 4096) // self.group_rows, self.block_n)

    def smem_bytes(self, problem: Any, device: Device) -> Column:
        beside = KERNELS.of(self).bytes_beside_stages(self, problem)
        return self.stages * self.stage_bytes(problem) + beside
