"""A persistent family has a program for each SM, which walks the tiles and loads them by TMA."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from tilewright._core.columns import Column, least
from tilewright._core.device import Device
from tilewright._core.model.traffic import NEIGHBOURS
from tilewright.ops._gemm.families.base import Configs, Family, Step
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._gemm.problem import Matmul, Operand

if TYPE_CHECKING:
    from tilewright.ops._gemm.config import Config

# Barriers, and the scratch that Triton uses to broadcast a scalar.
SMEM_RESERVE_BYTES = 1024


class Persistent(Family):
    def runs_on(self, problem: Matmul, device: Device) -> bool:
        return device.has_tma and problem.precision != "fp32"

    def configs(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        pack_a, pack_b = (int(not _is_readable(x)) for x in (problem.a, problem.b.transposed))
        tiles = self._loading(tiles.having(pack_a=pack_a, pack_b=pack_b), problem)
        return self.with_stages(tiles, problem, device, wide)

    def _loading(self, tiles: Configs, problem: Matmul) -> Configs:
        """Add any other ways to load the tiles."""
        return tiles

    def deepest(self, c: "Config", problem: Matmul, device: Device) -> Column:
        """Count the most stages that fit."""
        return c.most_stages(device.smem_bytes - c.smem_bytes(problem, device), problem, device)

    def walks(self, c: "Config", cols: Column, height: int, wide: bool) -> Column:
        if height == 1:  # which pays if neighbouring programs then cover whole rows
            return wide | (cols <= NEIGHBOURS)
        return wide or height < 32

    def sums_in_order(self, problem: Matmul) -> bool:
        return problem.a.item_bytes == 2  # TMA has its own way to round to TF32

    def programs(self, c: "Config", problem: Matmul, device: Device) -> Column:
        return least(c.tiles(problem) * c.split + c.helpers(problem, device), device.sm_count)

    def smem_bytes(self, c: "Config", problem: Matmul, device: Device) -> Column:
        columns = c.family.turns * c.family.staged_columns(c, problem)
        staging_bytes = c.block_m * columns * problem.out.item_bytes
        return c.stages * c.stage_bytes(problem) + staging_bytes + SMEM_RESERVE_BYTES

    def tile_name(self, c: "Config") -> Hashable:
        return "persistent", c.block_m, c.block_n, c.swap

    def work(
        self, c: "Config", problem: Matmul, device: Device, step: Step, is_plain: bool
    ) -> dict[str, Column]:
        # TMA fills the rows of a and of b that are past the end with zeros.
        grid, (m, n) = step.grid, c.sides(problem)
        below = (grid.rows * c.block_m - m) * (c.slide == 0)
        if np.min(m) < 128:  # or else it fills a warpgroup's rows, and none is skipped
            below -= c.family.skipped_rows(c, problem)
        beside = grid.cols * c.block_n - n
        return {
            "engine": c.family.engine,
            "stages": c.stages,
            "last_steps": step.count - c.tail - (c.split - 1) * c.slice_steps(problem),
            "peeled_steps": 0.0,
            "step_chain": 0.0,
            "step_is_wide": False,
            "step_smem_bytes": c.wgmma_rows(c.pieces(problem)) * step.row_bytes,
            "step_load_bytes": (step.real_height + step.real_width / c.cluster) * step.row_bytes,
            "step_fill_bytes": (below + beside) * step.row_bytes,
            # An edge tile slows the others too, as they fall out of step and share fewer loads.
            "step_usual_fill_bytes": (below / np.cbrt(grid.rows) + beside / np.cbrt(grid.cols))
            * step.row_bytes,
            "stores_slowly": ~c.stores_by_tma(problem) | (c.staging < 2),
            "hides_epilogue": c.family.turns > 1,
            "partial_bytes": c.block_m * c.block_n * float(PARTIAL_BYTES),
            "partial_rounds": step.partials,
        }


def _is_readable(operand: Operand) -> bool:
    """Whether TMA can read an [M or N, K] operand where it lies."""
    is_transposable = operand.item_bytes == 2  # by wgmma
    return operand.has_aligned_rows or (is_transposable and operand.transposed.has_aligned_rows)
