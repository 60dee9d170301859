"""A `MixedTask` tunes a product with quantised weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright._tuner.task import Route
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.plan import OUT
from tilewright.ops._gemm.reference import BLOCK, compare, compare_whole
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import sample_input
from tilewright.ops._gemm.work import vendor_estimate_us
from tilewright.ops._mixed import SPEC, vendor
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.kernels.arguments import SQUARES_RUN
from tilewright.ops._mixed.plan import FUSED_SLOTS, NEXT_SQUARES, SLOTS, WEIGHTED, MixedPlanner
from tilewright.ops._mixed.problem import Mixed
from tilewright.ops._mixed.space import rules, space
from tilewright.ops._mixed.work import describe

# Of the sums' typical size, in units of the inputs' epsilon: each scaled weight is rounded.
ROUNDINGS = 4
WIDENING_PASSES = 3  # over the 16-bit weights, that PyTorch makes before it multiplies
SAMPLE_EPS = 0.25  # large enough to be missed
ERROR_GROWTH = 8  # in a fused call, where an error is multiplied by a value of its own


class MixedTask(TiledTask[Mixed]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner, config_type = MixedPlanner, MixedConfig

    @property
    def output_slots(self) -> tuple[int, ...]:  # type: ignore[override]
        return (OUT, WEIGHTED, NEXT_SQUARES) if self.problem.next_norm else (OUT,)

    @property
    def _folded(self) -> vendor.Folded:
        return vendor.Folded(*(getattr(self.problem, name) for name in vendor.Folded._fields))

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
        if self.problem.is_fused:
            return partial(vendor.fused, self.problem.group, self._folded)
        return partial(vendor.widened, self.problem.group)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem = self.problem
        operands = dict(problem.operands)
        if problem.next_norm:
            operands["weighted"], operands["next_squares"] = problem.norm_outputs
        made = {name: sample_input(o, where, generator)[0] for name, o in operands.items()}
        # Results near 1 keep fp16 in range, and make a missing bias show.
        typical_weight = 1 if problem.is_fp8 else 2 ** (problem.bits - 2)
        memory_of(made["a"]).mul_(problem.k**-0.5 / typical_weight)
        if problem.zero:
            memory_of(made["zero"]).random_(-4, 4, generator=generator)
        if problem.squares:
            memory_of(made["squares"]).uniform_(0, SQUARES_RUN, generator=generator)
        if problem.is_fused:
            return [*map(made.get, FUSED_SLOTS), SAMPLE_EPS]
        return [*map(made.get, SLOTS)]

    def find_fault(self, values: list[Any], result: Any) -> str | None:
        problem, (a, b, bias, zeros, _, scales) = self.problem, values[: len(SLOTS)]
        tolerance = ROUNDINGS * torch.finfo(a.dtype).eps

        def sums(_: slice, rows: slice, cols: slice) -> Tensor:
            scale, zero = (
                t if t is None else t.expand(-1, problem.n)[:, cols] for t in (scales, zeros)
            )
            weights = vendor.widen(b[:, cols], scale, zero, problem.k, torch.float64, problem.group)
            return torch.mm(a[rows].double(), weights)[None]

        if not problem.is_fused:
            tensors = {"out": result[None]} | ({} if bias is None else {"bias": bias})
            return compare(tensors, sums, tolerance)
        # Its steps join columns, so all are computed. Such a call has few rows.
        blocks = (slice(start, start + BLOCK) for start in range(0, problem.n, BLOCK))
        product = torch.cat([sums(slice(None), slice(None), cols)[0] for cols in blocks], 1)
        results = result if problem.next_norm else [result]
        for ours, exact in zip(
            results, vendor.finished(product, self._folded, values), strict=True
        ):
            if fault := compare_whole(ours, exact, ERROR_GROWTH * tolerance):
                return fault
        return None
