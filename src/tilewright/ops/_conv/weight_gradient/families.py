"""The weights' gradient has a family of its own, and limits and costs on each of its kernels."""

from math import gcd, prod
from typing import TYPE_CHECKING

import numpy as np

from tilewright._core.columns import Column, least, most
from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv.depthwise import sliding_work
from tilewright.ops._conv.families import DenseRules, DenseWork, through_pointers, through_windows
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.weight_gradient.problem import WeightGradient
from tilewright.ops._gemm.config import CHUNK_BYTES, Config
from tilewright.ops._gemm.families import ByKernel, Cooperative
from tilewright.ops._gemm.families.base import Configs, Step
from tilewright.ops._gemm.families.by_kernel import Rules
from tilewright.ops._gemm.families.persistent import SMEM_RESERVE_BYTES
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._gemm.work import describe_work

if TYPE_CHECKING:
    from tilewright.ops._conv.weight_gradient.config import WeightConfig

MIN_SLICE_STEPS = 4
PASS_SHARE = 0.5  # of the time of a copy of the partial sums, which are only read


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


class OnPointer:
    def rows(self, conv: WeightGradient) -> int:
        """Count the rows that its tiles cover."""
        return conv.product.m

    def smem_bytes(self, c: "WeightConfig", conv: WeightGradient, device: Device) -> Column:
        return c.family.smem_bytes(c, conv.product, device)

    def partial_sums(self, c: "WeightConfig", conv: WeightGradient) -> Column:
        """Count those that it leaves for a second kernel."""
        return 0

    def rules(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseRules
    ) -> Rules:
        return dense()

    def work(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseWork
    ) -> Work:
        item_bytes, is_aligned = conv.x.item_bytes, conv.x.is_aligned and conv.out.is_aligned
        width_bytes = (
            gcd(conv.group_channels * item_bytes, VECTOR_BYTES) if is_aligned else item_bytes
        )
        return through_pointers(dense(), c, conv, VECTOR_BYTES / width_bytes)


class OnHopper(OnPointer):
    """Each tap's channels are padded to what TMA brings at a time."""

    def rows(self, conv: WeightGradient) -> int:
        return packing(conv).conv.taps * conv.padded_channels

    def smem_bytes(self, c: "WeightConfig", conv: WeightGradient, device: Device) -> Column:
        """It has room to store its tile in fp32, by TMA."""
        staging_bytes = c.groups * c.staging * CHUNK_BYTES + SMEM_RESERVE_BYTES
        return c.stages * c.stage_bytes(conv.product) + staging_bytes

    def rules(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseRules
    ) -> Rules:
        is_unpadded = conv.padded_channels == conv.group_channels and not conv.folds
        is_whole = conv.padded_channels % c.group_rows == 0
        is_whole &= (conv.groups == 1) | (conv.group_filters % c.block_n == 0)
        return super().rules(c, conv, device, dense) | {
            "TMA's tiles end where a tap and a group do": is_whole,
            "its rows lie as the weights do": is_unpadded and conv.weight.strides[1] == 1,
        }

    def work(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseWork
    ) -> Work:
        return through_windows(dense(), c, conv)._replace(stores_slowly=True)


class OnSlices(OnHopper):
    def partial_sums(self, c: "WeightConfig", conv: WeightGradient) -> Column:
        return c.split * prod(c.sides(conv.product))

    def work(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseWork
    ) -> Work:
        work = super().work(c, conv, device, dense)
        return work._replace(
            partials=0.0,
            tile_bytes=work.tile_bytes * PARTIAL_BYTES / conv.x.item_bytes,
            stores_slowly=False,
            copy_bytes=work.copy_bytes + PASS_SHARE * PARTIAL_BYTES * self.partial_sums(c, conv),
        )

    def rules(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseRules
    ) -> Rules:
        """The second kernel puts each row in its place."""
        return super().rules(c, conv, device, dense) | {"its rows lie as the weights do": True}


class OnSliding(OnPointer):
    def partial_sums(self, c: "WeightConfig", conv: WeightGradient) -> Column:
        return c.split * c.strips(conv) * conv.taps

    def rules(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseRules
    ) -> Rules:
        """A product's rules do not bind it."""
        return {"each filter reads one channel": conv.is_depthwise}

    def work(
        self, c: "WeightConfig", conv: WeightGradient, device: Device, dense: DenseWork
    ) -> Work:
        partial_bytes = PARTIAL_BYTES * self.partial_sums(c, conv)
        return sliding_work(c, conv, device)._replace(
            wave_input_bytes=float(conv.dram_bytes),
            dram_input_bytes=float(conv.dram_bytes),
            output_bytes=partial_bytes,
            copy_bytes=PASS_SHARE * partial_bytes,
        )


def as_product(c: "WeightConfig", conv: WeightGradient, device: Device) -> Work:
    copies = (packing(conv).x, conv.out_copy)
    x_bytes, out_bytes = (float(copy.distinct_bytes) if copy else 0.0 for copy in copies)
    work = describe_work(c, conv.product, device)
    return work._replace(copy_bytes=c.pack_a * x_bytes + c.pack_b * out_bytes)


KERNELS = ByKernel(OnPointer(), hopper=OnHopper(), sliced=OnSlices(), sliding=OnSliding())
