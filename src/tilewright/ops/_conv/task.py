"""A `ConvTask` tunes a convolution."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch.switches import are_convolutions_deterministic
from tilewright._tuner import policy
from tilewright._tuner.task import Route
from tilewright.ops._conv import SPEC, reference, vendor
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.depthwise_plan import DepthwisePlanner, SlidingPlanner
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.plan import ConvPlanner, PlainPlanner, SwappedPlanner
from tilewright.ops._conv.problem import Conv
from tilewright.ops._conv.space import rules, space
from tilewright.ops._conv.tensors import sample_images
from tilewright.ops._conv.work import describe, vendor_times_us
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import ByKernel
from tilewright.ops._gemm.plan import Planner
from tilewright.ops._gemm.reference import SUM_TOLERANCE, compare
from tilewright.ops._gemm.task import TiledTask

TOLERANCE_FACTOR = 4  # over a product's: cuDNN may choose an algorithm that transforms its inputs
PLANNERS = ByKernel(ConvPlanner, depthwise=DepthwisePlanner, sliding=SlidingPlanner)


def planner_for(conv: Conv, config: ConvConfig, device: Device) -> Planner:
    if conv.plain_product is None:
        return PLANNERS.of(config)(conv.upright.implicit, config, device)
    product, is_swapped = conv.plain_product
    return (SwappedPlanner if is_swapped else PlainPlanner)(product, config, device)


class ConvTask(TiledTask[Conv]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner = staticmethod(planner_for)

    @property
    def config_type(self) -> type[Config]:  # type: ignore[override]
        return Config if self.problem.plain_product else ConvConfig

    def must_repeat(self) -> bool:
        return are_convolutions_deterministic()

    def count_helpers(self) -> int:
        if self.problem.plain_product or "a" not in self._packed():
            return super().count_helpers()
        return sum(copy is not None for copy in packing(self.problem)[:2])

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        conv = self.problem
        passes = sum(map(bool, (conv.bias, conv.activation, conv.residual)))
        return vendor_times_us(conv, self.device, vendor.candidates(conv, self.device), passes)

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        return vendor.route(self.problem, candidate, policy.may_time_now(where))

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        conv = self.problem
        made = {
            name: sample_images(o, conv.channels_last, where, generator)
            for name, o in conv.operands.items()
        }
        memory_of(made["weight"]).mul_(conv.depth**-0.5)  # sums near 1
        if "bias" in made:
            made["bias"] = made["bias"].flatten(2)[0, :, 0]
        return [*map(made.get, ("x", "weight", "bias", "residual", "out"))]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        conv, (x, weight, bias, residual, _) = self.problem, values
        if not self.space("default").table:
            return None  # all the candidates are PyTorch's own
        tensors = {"out": result, "residual": residual}
        tensors = {name: t.flatten(2).mT for name, t in tensors.items() if t is not None}
        tensors |= {} if bias is None else {"bias": bias}
        tolerance = TOLERANCE_FACTOR * SUM_TOLERANCE[conv.precision]
        return compare(
            tensors, partial(reference.sums, conv, x, weight), tolerance, conv.activation
        )
