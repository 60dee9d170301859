"""A `WeightTask` tunes the weights' gradient."""

from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright._core.trial import Candidate
from tilewright._torch.switches import are_convolutions_deterministic
from tilewright._tuner import policy
from tilewright._tuner.task import Route
from tilewright.ops._conv import reference, vendor
from tilewright.ops._conv.task import TOLERANCE_FACTOR
from tilewright.ops._conv.tensors import empty, is_channels_last, laid_out, sample_images
from tilewright.ops._conv.weight_gradient import SPEC
from tilewright.ops._conv.weight_gradient.config import WeightConfig
from tilewright.ops._conv.weight_gradient.families import KERNELS, as_product
from tilewright.ops._conv.weight_gradient.plan import planner_for
from tilewright.ops._conv.weight_gradient.problem import WeightGradient
from tilewright.ops._conv.weight_gradient.space import rules, space
from tilewright.ops._conv.work import vendor_times_us
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.reference import SUM_TOLERANCE, compare_whole
from tilewright.ops._gemm.task import TiledTask

REFERENCE_ELEMENTS = 2**24  # of each input, that are in fp64 at a time


def describe(c: WeightConfig, conv: WeightGradient, device: Device) -> Work:
    dense = cache(lambda: as_product(c, conv, device))
    return Work(*np.broadcast_arrays(*KERNELS.of(c).work(c, conv, device, dense)))


class WeightTask(TiledTask[WeightGradient]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner, config_type = staticmethod(planner_for), WeightConfig

    def must_repeat(self) -> bool:
        return are_convolutions_deterministic()

    def count_helpers(self) -> int:
        return super().count_helpers() + 1  # which adds up the slices

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        layouts = vendor.layouts(self.problem)
        candidates = [Candidate("torch", vendor.CUDNN, layout) for layout in layouts]
        return vendor_times_us(self.problem, self.device, candidates)

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        conv, inner = self.problem, vendor.inner_layout(candidate)
        run = partial(
            by_pytorch, vendor.Knobs.of(conv), conv.weight.shape, conv.channels_last, inner
        )
        return vendor.searching_once(run) if policy.may_time_now(where) else run

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        conv = self.problem
        x, grad, result = (
            sample_images(images, images.strides[1] == 1, where, generator)
            for images in (conv.x, conv.out, conv.weight)
        )
        for tensor in (x, grad):
            memory_of(tensor).mul_(conv.pixels**-0.25)  # for sums near 1
        return [x, grad, None, None, result]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        tolerance = TOLERANCE_FACTOR * SUM_TOLERANCE[self.problem.precision]
        return compare_whole(result.flatten(1), self._exact(*values[:2]).flatten(1), tolerance)

    def _exact(self, x: Tensor, grad: Tensor) -> Tensor:
        conv, grad = self.problem, grad.flatten(2)
        total = x.new_zeros((*conv.weight.shape[:2], conv.taps), dtype=torch.float64)
        pixels = max(REFERENCE_ELEMENTS // max(x.shape[1], grad.shape[1]), 1)
        images = max(pixels // grad.shape[2], 1)
        blocks = torch.arange(grad.shape[2], device=x.device).split(pixels)
        for first, places in product(range(0, len(x), images), blocks):
            some = slice(first, first + images)
            by_group = grad[some, :, places].double().unflatten(1, (conv.groups, -1))
            for tap, inputs in enumerate(reference.tap_inputs(conv, x[some], places)):
                inputs = inputs.unflatten(2, (conv.groups, -1))
                total[:, :, tap] += torch.einsum("ngfp,npgc->gfc", by_group, inputs).flatten(0, 1)
        return total


def by_pytorch(
    knobs: vendor.Knobs, shape: Any, channels_last: bool, inner: bool | None, *values: Any
) -> Tensor:
    """Run cuDNN, after converting the inputs to channels-last or from it if `inner` says so."""
    x, grad = values[:2] if inner is None else (laid_out(t, inner) for t in values[:2])
    unread = empty(x, shape, is_channels_last(x))
    return laid_out(vendor.gradient(1, grad, x, unread, knobs), channels_last)
