"""An `EightBitTask` tunes a product of 8-bit matrices."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright._gpu.program import ELEMENT_TYPES
from tilewright._tuner.task import Route
from tilewright.ops._eight_bit import SPEC, vendor
from tilewright.ops._eight_bit.plan import EightBitPlanner
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._eight_bit.space import space
from tilewright.ops._eight_bit.work import describe
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.reference import compare, exact_product
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import sample_input
from tilewright.ops._gemm.work import vendor_estimate_us

INT8_DEVIATION = 74  # of uniform values
# As shares of the sums' typical size.
PROMOTED_TOLERANCE = 2**-8
FAST_TOLERANCE = 2**-3


class EightBitTask(TiledTask[EightBit]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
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
        return partial(vendor.widened, dtype, problem.by_block)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem = self.problem
        made = {name: sample_input(o, where, generator)[0] for name, o in problem.operands.items()}
        # Results near 1 keep fp16 in range, and make a missing bias show.
        typical_sum = problem.k**0.5 * (INT8_DEVIATION**2 if problem.is_int8 else 1)
        scales = [made[name] for name in ("scale_a", "scale_b") if name in made]
        for scale in scales:
            size = typical_sum ** (-1 / len(scales))
            memory_of(scale).uniform_(size / 2, 3 * size / 2, generator=generator)
        return [*map(made.get, ("a", "b", "bias", "residual", "out", "scale_a", "scale_b"))]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        problem, (a, b, bias, _, _, scale_a, scale_b) = self.problem, values

        def sums(_: slice, rows: slice, cols: slice) -> Tensor:
            if problem.by_block:
                places = torch.arange(problem.n, device=a.device)[cols] // SCALE_BLOCK
                left = vendor.by_blocks(a[rows].double(), scale_a[rows], 1)
                right = vendor.by_blocks(b[:, cols].T.double(), scale_b.T[places], 1)
                return (left @ right.T)[None]
            product = exact_product(a[None, rows], b[None, :, cols])
            for scale in (scale for scale in (scale_a, scale_b) if scale is not None):
                product *= scale.expand_as(result)[rows, cols]
            return product

        tolerance = PROMOTED_TOLERANCE if problem.promotes else FAST_TOLERANCE
        tensors = {"out": result[None]} | ({} if bias is None else {"bias": bias})
        return compare(tensors, sums, 0 if problem.is_int8 else tolerance)
