"""The weights' gradient has few tiles and a very long K, so its configs cut K finely."""

from typing import Any

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.depthwise import SLIDING
from tilewright.ops._conv.weight_gradient.families import KERNELS, SLICED
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import FAMILIES, Family


class WeightConfig(ConvConfig):
    """Each `problem` is a ByPixel. A sliding config means what it does for a convolution."""

    @staticmethod
    def families() -> tuple[Family, ...]:
        return (*FAMILIES, SLICED, SLIDING)

    def sides(self, problem: Any) -> tuple[Column, Column]:
        conv = problem.source
        return KERNELS.of(self).rows(conv), self.filter_columns(conv)

    def steps(self, problem: Any) -> Column:
        return Config.steps(self, problem)

    def smem_bytes(self, problem: Any, device: Device) -> Column:
        return KERNELS.of(self).smem_bytes(self, problem.source, device)

    def sliding_registers(self, conv: Any) -> Column:
        """The next line of the gradient is on its way too."""
        return super().sliding_registers(conv) + self.block_k
