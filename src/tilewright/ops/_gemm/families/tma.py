"""In the tma family the multiplying warps issue the loads too, and Triton pipelines them."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

from tilewright._core.columns import Column, least, pick
from tilewright._core.device import Device
from tilewright._core.model.work import Engine
from tilewright.ops._gemm.families.base import Configs, Tile
from tilewright.ops._gemm.families.persistent import Persistent
from tilewright.ops._gemm.outline import MAX_AREA, Outline, shrunk
from tilewright.ops._gemm.problem import Matmul

if TYPE_CHECKING:
    from tilewright.ops._gemm.config import Config


class Tma(Persistent):
    name = kernel = "tma"
    engine = Engine.TMA

    def tiles(self, outline: Outline) -> Iterator[Tile]:
        heights = shrunk((64, 128, 256), outline.m, smallest=64)
        widths = shrunk((32, 64, 128, 256), outline.n, smallest=32)
        for block_m, block_n in product(heights, widths):
            area = block_m * block_n
            row_bytes = (128, 256) if outline.wide else (128,) if area >= 128 * 128 else (256,)
            for block_k in outline.depths(row_bytes) if area <= MAX_AREA else ():
                yield block_m, block_n, block_k, 8 if area > 128 * 128 else 4

    def with_stages(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        deepest = self.deepest(tiles.columns, problem, device)
        counts = range(3, device.max_stages + 1) if wide else (6,)
        return tiles.each("stages", [least(deepest, count) for count in counts])

    def staged_columns(self, c: "Config", problem: Matmul) -> Column:
        """It stores in halves, but passes a whole tile of an addend through shared memory."""
        addend = any(o and o.strides[1] and o.strides[2] for o in (problem.bias, problem.residual))
        return c.block_n if addend else c.block_n // 2

    def warps_to_promote(self, c: "Config") -> Column:
        return pick(c.block_m * c.block_n >= 128 * 128, 8, c.warps)

    def arguments(self, planner: Any) -> dict[str, Any]:
        return dict(planner.tma_args())
