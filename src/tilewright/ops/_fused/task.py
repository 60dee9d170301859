"""A `FusedTask` tunes a fused product."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._core.launch import Plan
from tilewright._core.trial import Candidate
from tilewright._tuner.task import Route
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._fused import SPEC, reference, vendor
from tilewright.ops._fused.plan import FIRST_OUT, FusedPlanner, PassPlanner
from tilewright.ops._fused.problem import BIASES, HEAD_NORMS, INPUTS, WEIGHTS, Fused
from tilewright.ops._fused.space import rules, space
from tilewright.ops._fused.work import describe, unfused_estimate_us
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import sample_input

SAMPLE_EPS = 0.25  # large enough to show if it is missing


class FusedTask(TiledTask[Fused]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe)
    rules_of = staticmethod(rules)
    planner = FusedPlanner

    @property
    def output_slots(self) -> tuple[int, ...]:  # type: ignore[override]
        count = len(self.problem.outputs) + 2 * self.problem.fusion.has_statistics
        return tuple(range(FIRST_OUT, FIRST_OUT + count))

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        """With none of our kernels allowed, the passes are PyTorch's too."""
        candidate = vendor.UNFUSED if has_rivals else vendor.EAGER
        return {candidate: unfused_estimate_us(self.problem, self.device)}

    def plan(self, candidate: Candidate) -> Plan:
        if candidate != vendor.UNFUSED:
            return super().plan(candidate)
        planner = PassPlanner(self.problem, self.device)
        return Plan(planner.before().launches + planner.after().launches)

    def count_helpers(self) -> int:
        return len(self.plan(vendor.UNFUSED).launches)

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        problem = self.problem
        if candidate == vendor.UNFUSED:
            return vendor.unfused(problem, self.device, where)
        return partial(vendor.plain, problem.fusion, problem.options)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem, made = self.problem, dict[str, Tensor]()
        for name, operand in problem.operands.items():
            matrix = sample_input(operand, where, generator)[0]
            if name in WEIGHTS:  # sums near 1 keep fp16 in range, and make a missing bias show
                memory_of(matrix).mul_(problem.product.k**-0.5)
            if name in ("cos", "sin"):
                memory_of(matrix).cos_()
            is_vector = name in (*BIASES, "norm", *HEAD_NORMS)
            made[name] = matrix.T if name in WEIGHTS else matrix[0] if is_vector else matrix
        a, shapes = made["a"], (out.shape for out in problem.outputs)
        outs: list[Tensor | None] = [a.new_empty(m, halves * n) for halves, m, n in shapes]
        if problem.fusion.has_statistics:
            outs += [a.new_empty(len(a), 1, dtype=torch.float32) for _ in range(2)]
        return [*map(made.get, INPUTS), *(*outs, None, None)[:3], SAMPLE_EPS]

    def find_fault(self, values: list[Any], result: Any) -> str | None:
        results = result if isinstance(result, tuple) else (result,)
        return reference.find_fault(self.problem, values, results)
