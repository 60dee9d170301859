"""A `GroupedTask` tunes a grouped product."""

from functools import partial
from itertools import accumulate
from random import Random
from typing import Any

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright._gpu.program import ELEMENT_TYPES
from tilewright._tuner.task import Route
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm import eight_bit
from tilewright.ops._gemm.reference import SUM_TOLERANCE, compare
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import sample_input
from tilewright.ops._gemm.work import vendor_estimate_us
from tilewright.ops._grouped import SPEC, vendor
from tilewright.ops._grouped.plan import GroupedPlanner
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.space import rules, space
from tilewright.ops._grouped.work import UNEVEN_SHARE, describe

VENDOR_SLOWDOWN = 1.3  # against a batched product, with the pass that writes the zeros


class GroupedTask(TiledTask[Grouped]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner = GroupedPlanner

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        """The loop waits for the GPU, so it may not win where anything else can run."""
        time_us = VENDOR_SLOWDOWN * vendor_estimate_us(self.problem.typical, self.device)
        if vendor.is_native(self.problem, self.device):
            return {vendor.GROUPED_MM: time_us}
        return {} if has_rivals else {vendor.LOOP: time_us}

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        if self.problem.has_bytes:
            dtype = ELEMENT_TYPES[self.problem.out.dtype]
            return partial(vendor.looped_eight_bit, dtype, self.problem.by_block)
        if self.problem.alignment:
            return partial(vendor.looped_contiguous, self.problem.gathered)
        return vendor.native if candidate == vendor.GROUPED_MM else vendor.looped

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem = self.problem
        made = {name: sample_input(o, where, generator) for name, o in problem.operands.items()}
        if problem.has_bytes:
            eight_bit.draw_scales(made, generator)
        else:
            memory_of(made["b"]).mul_(problem.typical.k**-0.5)  # sums near 1 keep fp16 in range
        for name in made.keys() & {"a", "scale_a", "b" if problem.along_k else "out"}:
            made[name] = made[name][0]
        ends = torch.tensor(_ends(problem), dtype=torch.int32, device=where)
        table, starts, gather = ends, None, None
        places = torch.arange(problem.rows, dtype=torch.int32, device=where)
        if problem.alignment and problem.along_k:
            starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        elif problem.alignment:
            table = torch.bucketize(places, ends, out_int32=True, right=True)
        if problem.gathered:
            source = made[problem.gathered]
            count = source.shape[problem.along_k and problem.gathered == "a"]
            gather = places.random_(count, generator=generator)
        last = map(made.get, ("scale_a", "scale_b")) if problem.has_bytes else (starts, gather)
        return [*map(made.get, ("a", "b", "bias", "residual", "out")), table, *last]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        problem, (a, b, _, residual, _, table, starts, gather) = self.problem, values
        if problem.has_bytes:
            dtype = torch.float32 if result.is_floating_point() else result.dtype
            sums_of = vendor.looped_eight_bit(dtype, problem.by_block, *values)[None]
            tolerance = eight_bit.PROMOTED_TOLERANCE * problem.promotes
            return compare({"out": result[None]}, lambda *part: sums_of[part].double(), tolerance)

        def along_k(groups: slice, rows: slice, cols: slice) -> Tensor:
            tables = (table, starts, gather)
            factors = [*vendor.gather_along_k(problem.gathered, a[rows], b[:, cols], *tables)]
            return torch.stack([x.double() @ y.double() for x, y in factors[groups]])

        def by_rows(_: slice, rows: slice, cols: slice) -> Tensor:
            places = torch.arange(*rows.indices(problem.m), device=a.device)
            ends = torch.tensor(_ends(problem), device=a.device)
            counts = torch.bucketize(places, ends, right=True).bincount(minlength=len(b))
            parts = a[places if gather is None else gather[places]].double().split(counts.tolist())
            products = [x @ w[:, cols].double() for x, w in zip(parts, b, strict=True) if len(x)]
            return torch.cat(products)[None]

        tensors = {"out": result if problem.along_k else result[None]}
        tensors |= {} if residual is None else {"residual": residual}
        sums = along_k if problem.along_k else by_rows
        return compare(tensors, sums, SUM_TOLERANCE[problem.precision])


def _ends(problem: Grouped) -> list[int]:
    """Tuning uses this routing. Even and uneven ones both occur, so it is partly each."""
    random = Random(0)
    leans = [random.random() for _ in range(int(UNEVEN_SHARE * problem.groups / 2))]
    shares = [share for lean in leans for share in (1 + lean, 1 - lean)]
    shares += [1.0] * (problem.groups - len(shares))
    unit, extent = problem.alignment or 1, problem.rows
    ends = [unit * round(total * extent / problem.groups / unit) for total in accumulate(shares)]
    return [*(min(end, extent) for end in ends[:-1]), extent]
