"""A `DensePlanner` adds swapped operands, narrowed tiles and clusters to the common launches."""

from dataclasses import replace
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._core.launch import Descriptor, Int
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.kernels.arguments import COLUMN_UNIT, Sizes, Tiled, Tiling
from tilewright.ops._gemm.plan import OUT, A, B, Planner, make_descriptor, make_divisor
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._matmul.config import DenseConfig
from tilewright.ops._matmul.slicing import fixed_slices


class DensePlanner(Planner):
    """With swapped operands, its `problem` is the transposed one."""

    def __init__(self, problem: Matmul, config: Config, device: Device) -> None:
        self._narrows = config.block_n != power_of_two(config.block_n)
        self._narrows &= DenseConfig(*config).may_narrow(problem)
        if config.swap:
            problem, self.input_slots = problem.transposed, (B, A)
        super().__init__(problem, Config(*config), device)

    def _tiling(self) -> Tiling:
        config, tiling = self.config, super()._tiling()
        if self._narrows:
            tiling = tiling._replace(widths=(power_of_two(config.block_n),), narrowed=True)
        return tiling._replace(column_major=bool(config.swap), cluster=config.cluster)

    def pointer_args(self) -> dict[str, Any]:
        args, slices = super().pointer_args(), fixed_slices(self.problem)
        if slices > 1 and self.config.split == 1:
            args |= {"slices": make_divisor(slices), "IN_TURN": True}
        return args

    def _hopper_b(self, width: int) -> Tiled:
        if not self._narrows:
            return super()._hopper_b(width)
        # Triton is told of a tile's first rows, and one load brings them all.
        b = super()._hopper_b(COLUMN_UNIT)
        return b._replace(descriptor=replace(b.descriptor, rows=self.config.block_n))

    def _out_descriptor(self, rows: int, cols: int) -> Descriptor | None:
        if self.config.swap:
            return make_descriptor(OUT, self.problem.out.transposed, cols, rows)
        return super()._out_descriptor(rows, cols)

    def _sizes(self) -> Sizes:
        """No vector runs along the rows, so one binary serves every count of them."""
        sizes = super()._sizes()
        return sizes._replace(n=Int(self.problem.n)) if self.config.swap else sizes

    def _partial_elements(self) -> int:
        config, chunk = self.config, self.config.chunk(self.problem)
        return int(config.block_m * cdiv(config.block_n, chunk) * chunk)
