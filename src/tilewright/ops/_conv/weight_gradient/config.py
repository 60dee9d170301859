"""The weights' gradient has few tiles and a very long K, so its configs cut K finely."""

from typing import Any

import numpy as np

from tilewright._core.columns import Column, least, most, pick
from tilewright._core.device import Device
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.families import SLIDING
from tilewright.ops._conv.packing import packing
from tilewright.ops._gemm.config import CHUNK_BYTES, Config
from tilewright.ops._gemm.families import FAMILIES, Cooperative, Family, Hopper
from tilewright.ops._gemm.families.base import Configs, Step
from tilewright.ops._gemm.families.persistent import SMEM_RESERVE_BYTES
from tilewright.ops._gemm.problem import Matmul

MIN_SLICE_STEPS = 4


class Sliced(Cooperative):
    """Each slice of K is a tile of its own in fp32, and a second kernel adds them up.

    Stream-K has one program add a tile's slices in turn, which is too slow for dozens of them.
    """

    name = "sliced"

    def sharing(self, whole: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        """Fill the SMs once, or twice if that leaves fewer idle."""
        c = whole.columns
        limit = c.steps(problem) // MIN_SLICE_STEPS
        waves = (1, 2, 3, 4) if wide else (1, 2)
        fills = [most(least(n * device.sm_count // c.tiles(problem), limit), 1) for n in waves]
        return whole.having(self).each("split", fills)

    def rules(self, c: Config, problem: Matmul, device: Device) -> dict[str, Column]:
        steps = c.steps(problem)
        return super().rules(c, problem, device) | {
            "only a family that shares tiles cuts K": c.tail == 0,
            "every slice has a step": (c.split <= steps) & (c.split * steps < 2**30),
        }

    def slices(self, c: Config) -> Column:
        return c.split

    def work(
        self, c: Config, problem: Matmul, device: Device, step: Step, is_plain: bool
    ) -> dict[str, Column]:
        found = super().work(c, problem, device, step, is_plain)
        return found | {"last_steps": np.ceil(step.count), "partial_rounds": 0.0}


SLICED = Sliced()


class WeightConfig(ConvConfig):
    """Each `problem` is a ByPixel. A sliding config means what it does for a convolution."""

    @staticmethod
    def families() -> tuple[Family, ...]:
        return (*FAMILIES, SLICED, SLIDING)

    def sides(self, problem: Any) -> tuple[Column, Column]:
        conv = problem.source
        padded = packing(conv).conv.taps * conv.padded_channels
        return pick(self.family.is_a(Hopper), padded, problem.m), self.filter_columns(conv)

    def steps(self, problem: Any) -> Column:
        return Config.steps(self, problem)

    def smem_bytes(self, problem: Any, device: Device) -> Column:
        """A Hopper config has room to store its tile in fp32, by TMA."""
        staging_bytes = self.groups * self.staging * CHUNK_BYTES + SMEM_RESERVE_BYTES
        on_hopper = self.stages * self.stage_bytes(problem) + staging_bytes
        return pick(self.family.is_a(Hopper), on_hopper, super().smem_bytes(problem, device))

    def sliding_registers(self, conv: Any) -> Column:
        """The next line of the gradient is on its way too."""
        return super().sliding_registers(conv) + self.block_k
