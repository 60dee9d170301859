"""A `MatmulTask` tunes a dense product."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright._core.columns import Column
from tilewright._core.device import MIB, Device
from tilewright._core.model.work import Work
from tilewright._core.search import buckets
from tilewright._core.search.ranking import Ranking
from tilewright._core.trial import Candidate
from tilewright._gpu.program import ELEMENT_TYPES
from tilewright._tuner.task import Harness, Route
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.plan import OUT
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._gemm.reference import SUM_TOLERANCE, compare, exact_product
from tilewright.ops._gemm.space import rules
from tilewright.ops._gemm.task import TiledTask
from tilewright.ops._gemm.tensors import describe, sample_input
from tilewright.ops._gemm.work import describe_work, vendor_estimate_us
from tilewright.ops._matmul import SPEC, power, vendor
from tilewright.ops._matmul.config import DenseConfig
from tilewright.ops._matmul.plan import DensePlanner
from tilewright.ops._matmul.slicing import fixed_slices
from tilewright.ops._matmul.space import lies_as_a_layer, space
from tilewright.ops._matmul.variants import EXACT_ROWS, alike_rows, variants

# An operand above this size is borrowed, not sampled, if a candidate will copy it too.
SMALL_OPERAND_BYTES = 16 * MIB
TENSORS = ("a", "b", "bias", "residual", "out")


class MatmulTask(TiledTask[Matmul]):
    op, version = SPEC.name, SPEC.version
    space_of, work_of = staticmethod(space), staticmethod(describe_work)
    rules_of = staticmethod(rules)
    planner, config_type = DensePlanner, DenseConfig
    times_sole_candidate = True

    def __init__(
        self, problem: Matmul, device: Device, inputs: Mapping[str, Tensor] | None = None
    ) -> None:
        """`inputs` are the caller's operands, for when there is no room for sample inputs."""
        super().__init__(problem, device)
        self._inputs, self._borrowed = inputs or {}, dict[str, Tensor]()

    def kernels_like(self, candidates: Collection[Candidate], effort: str) -> Ranking:
        others = _configs(candidates)
        if not others:
            return Ranking.of({})
        if not lies_as_a_layer(self.problem) or fixed_slices(self.problem) > 1:
            return super().kernels_like(candidates, effort)
        return self.priced(variants(others, self.problem, self.device))

    def typical(self, candidates: Iterable[Candidate]) -> Matmul:
        alike = alike_rows(self.problem.m, _configs(candidates))
        if len(alike) == 1 or not lies_as_a_layer(self.problem):
            return self.problem
        typical = self.problem.with_rows(alike[len(alike) // 2])
        return typical if lies_as_a_layer(typical) else self.problem

    def typical_rows(self, candidates: Iterable[Candidate]) -> Iterator[int]:
        configs, rows = _configs(candidates), max(self.problem.m // 2, EXACT_ROWS) + 1
        while rows < self.problem.m <= buckets.SIDES[-1]:  # the longer buckets have too many
            if len(alike := alike_rows(rows, configs)) > 1:
                yield rows
            rows = alike.stop

    def handicaps(self, work: Work) -> Column:
        return power.handicaps(work, self.problem, self.device)

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        candidates = vendor.candidates(self.problem, self.device)
        return dict.fromkeys(candidates, vendor_estimate_us(self.problem, self.device))

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        return vendor.route(
            candidate, self.problem.activation, ELEMENT_TYPES[self.problem.out.dtype]
        )

    def harness(self, where: torch.device) -> Harness:
        # A task of its own, as this one's plans are for other strides than a borrowed input has.
        task, packed = MatmulTask(self.problem, self.device), self._packed()
        views: dict[str, Any] = {n: describe(t) for n, t in self._inputs.items() if n in packed}
        views = {n: view for n, view in views.items() if view.distinct_bytes > SMALL_OPERAND_BYTES}
        task.problem = replace(self.problem, **views)
        task._borrowed = {name: self._inputs[name] for name in views}
        return Harness(task, where)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem, made = self.problem, dict(self._borrowed)
        wanted = {name: view for name, view in problem.operands.items() if name not in made}
        made |= {name: sample_input(view, where, generator) for name, view in wanted.items()}
        if "b" not in self._borrowed:
            # Sums near 1 keep fp16 in range, and make a missing bias or activation show.
            memory_of(made["b"]).mul_(problem.k**-0.5)
        made = {name: tensor[0] if problem.batch == 1 else tensor for name, tensor in made.items()}
        if problem.bias and problem.bias.strides[1] == 0:
            made["bias"] = made["bias"][0]  # PyTorch fuses a bias only if it is a vector
        alpha, beta = 0.75 if problem.has_alpha else 1, -1.5 if problem.has_beta else 1
        return [*map(made.get, TENSORS), alpha, beta]

    def find_fault(self, values: list[Any], result: Tensor) -> str | None:
        named = zip(TENSORS, (*values[:OUT], result), strict=True)
        batches = {name: t if t.dim() == 3 else t[None] for name, t in named if t is not None}
        problem, a, b, (alpha, beta) = self.problem, batches["a"], batches["b"], values[OUT + 1 :]

        def sums(some: slice, rows: slice, cols: slice) -> Tensor:
            return exact_product(a[some, rows], b[some, :, cols]).mul_(alpha)

        return compare(batches, sums, SUM_TOLERANCE[problem.precision], problem.activation, beta)


def _configs(candidates: Iterable[Candidate]) -> list[Config]:
    return [Config.of(candidate) for candidate in candidates if Config.can_read(candidate)]
