"""An `EightBitTask` tunes a product of 8-bit matrices."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright._core.trial import Candidate
from tilewright._gpu.program import ELEMENT_TYPES
from tilewright._tuner.task import Route
from tilewright.ops._eight_bit import SPEC, vendor
from tilewright.ops._eight_bit.plan import EightBitPlanner
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._eight_bit.space import rules, space
from tilewright.ops._gemm import eight_bit
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.promotion import with_promotions
from tilewright.ops._gemm.reference import compare, exact_product
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import sample_input
from tilewright.ops._gemm.work import describe_work, vendor_estimate_us

FAST_TOLERANCE = 2**-3  # as a share of the sums' typical size


def describe(c: Config, problem: EightBit, device: Device) -> Work:
    return with_promotions(describe_work(c, problem, device), c, problem, device)


class EightBitTask(TiledTask[EightBit]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner = EightBitPlanner

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        candidate = vendor.native(self.problem, self.device)
        if candidate is None and has_rivals:
            return {}
        slowdown = 1 if candidate == vendor.SCALED_MM else 1.5
        return {
            candidate or vendor.WIDENED: slowdown * vendor_estimate_us(self.problem, self.device)
        }

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        problem, dtype = self.problem, ELEMENT_TYPES[self.problem.out.dtype]
        if candidate == vendor.SCALED_MM:
            return partial(vendor.scaled_mm, dtype, not problem.promotes)
        if candidate == vendor.INT_MM:
            return partial(vendor.int_mm, dtype)
        return partial(eight_bit.widened, dtype, problem.by_block)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem = self.problem
        made = {name: sample_input(o, where, generator)[0] for name, o in problem.operands.items()}
        eight_bit.draw_scales(made, generator)
        return [*map(made.get, ("a", "b", "bias", "residual", "out", "scale_a", "scale_b"))]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        problem, (a, b, bias, _, _, scale_a, scale_b) = self.problem, values

        def sums(_: slice, rows: slice, cols: slice) -> Tensor:
            if problem.by_block:
                places = torch.arange(problem.n, device=a.device)[cols] // SCALE_BLOCK
                left = eight_bit.by_blocks(a[rows].double(), scale_a[rows], 1)
                right = eight_bit.by_blocks(b[:, cols].T.double(), scale_b.T[places], 1)
                return (left @ right.T)[None]
            product = exact_product(a[None, rows], b[None, :, cols])
            for scale in (scale for scale in (scale_a, scale_b) if scale is not None):
                product *= scale.expand_as(result)[rows, cols]
            return product

        tolerance = eight_bit.PROMOTED_TOLERANCE if problem.promotes else FAST_TOLERANCE
        tensors = {"out": result[None]} | ({} if bias is None else {"bias": bias})
        return compare(tensors, sums, 0 if problem.is_int8 else tolerance)
