"""A `MixedTask` tunes a product with quantised weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright._tuner.task import Route
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.reference import compare
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import sample_input
from tilewright.ops._gemm.work import vendor_estimate_us
from tilewright.ops._mixed import SPEC, vendor
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.plan import MixedPlanner
from tilewright.ops._mixed.problem import Mixed
from tilewright.ops._mixed.space import rules, space
from tilewright.ops._mixed.work import describe

# Of the sums' typical size, in units of the inputs' epsilon: each scaled weight is rounded.
ROUNDINGS = 4
WIDENING_PASSES = 3  # over the 16-bit weights, that PyTorch makes before it multiplies


class MixedTask(TiledTask[Mixed]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner, config_type = MixedPlanner, MixedConfig

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        """Widening all the weights takes four times their memory, and pays only for many rows."""
        swapped, device = self.problem.swapped, self.device
        widening_us = WIDENING_PASSES * swapped.a.distinct_bytes / device.dram_bytes_per_us
        product_us = vendor_estimate_us(swapped, device)
        if has_rivals and widening_us > product_us:
            return {}
        return {vendor.WIDENED: widening_us + product_us}

    def count_helpers(self) -> int:
        return int(not self.problem.a.has_aligned_rows)

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        return partial(vendor.widened, self.problem.group)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem = self.problem
        made = {name: sample_input(o, where, generator)[0] for name, o in problem.operands.items()}
        # Results near 1 keep fp16 in range, and make a missing bias show.
        typical_weight = 1 if problem.is_fp8 else 2 ** (problem.bits - 2)
        memory_of(made["a"]).mul_(problem.k**-0.5 / typical_weight)
        if problem.zero:
            memory_of(made["zero"]).random_(-4, 4, generator=generator)
        return [*map(made.get, ("a", "b", "bias", "zero", "out", "scale"))]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        problem, (a, b, bias, zeros, _, scales) = self.problem, values

        def sums(_: slice, rows: slice, cols: slice) -> Tensor:
            scale, zero = (
                t if t is None else t.expand(-1, problem.n)[:, cols] for t in (scales, zeros)
            )
            weights = vendor.widen(b[:, cols], scale, zero, problem.k, torch.float64, problem.group)
            return torch.mm(a[rows].double(), weights)[None]

        tensors = {"out": result[None]} | ({} if bias is None else {"bias": bias})
        return compare(tensors, sums, ROUNDINGS * torch.finfo(a.dtype).eps)
