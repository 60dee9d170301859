"""The tasks that tune attention's two passes, and the one that finds a mask's spans."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from tilewright._core.launch import Plan
from tilewright._core.model.price import roofline_us
from tilewright._core.search.ranking import Ranking
from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._tuner.task import Route, Task
from tilewright.ops._attention import GRADIENTS, SPANS, SPEC, plan, space, vendor
from tilewright.ops._attention.kernels.arguments import CAUSAL, FIELDS, MASKED, NOTHING, UNMASKED
from tilewright.ops._attention.problem import (
    Attention,
    Gradients,
    MaskSpans,
    dense_like,
    spans_shape,
)
from tilewright.ops._attention.space import Config
from tilewright.ops._framework.tensors import random_like

PLAIN = Candidate("torch", "plain")
# cuDNN runs as if the mask were this, and our kernel then mends the tiles where it is not.
DONE_BY_CUDNN = {"causal": CAUSAL, "unmasked": UNMASKED, "masked": MASKED}
START_US = 5
NEXT_PLACE = 1.01  # what each place down a list of configs is taken to cost
# With nothing timed, our own first config runs, as it suits any mask.
CUDNN_SLOWDOWN, PLAIN_SLOWDOWN = 1.5, 50
TOLERANCE = 4  # roundings to the inputs' type, of a row's norm plus the typical row's
LOG_SUM_TOLERANCE = 1e-2

T = TypeVar("T", bound="PassTask")


class SpansTask(Task[MaskSpans]):
    """It has one kernel, so nothing is searched."""

    op, version = SPANS.name, SPANS.version
    output_slots = (plan.FOUND_SPANS,)

    def kernels(self, effort: str) -> Ranking:
        time_us = START_US + self.problem.dram_bytes / self.device.dram_bytes_per_us
        return Ranking.of({Candidate("triton", "spans"): time_us})

    def plan_for(self, problem: MaskSpans, candidate: Candidate) -> Plan:
        return plan.spans(problem, self.device)

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        return {} if has_rivals else {PLAIN: START_US}

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        return vendor.plain_spans

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        mask = _like(self.problem, _causal(self.problem.mask.shape, where))
        rows = vendor.plain_spans(mask, None, None) if self.problem.by_key else None
        return [mask, rows, vendor.plain_spans(mask, rows, None)]

    def find_fault(self, values: list[Any], result: Any) -> str | None:
        mask, _, _ = values
        is_visible = mask if mask.dtype is torch.bool else mask == 0
        counts = is_visible.sum(2 if self.problem.by_key else 3)[
            tuple(map(slice, result[:, :, 0].shape))
        ]
        is_right = (result[:, :, 1] - result[:, :, 0]).clamp(min=0) >= counts
        return None if is_right.all() else "a span leaves out a visible place"


class PassTask(Task[Attention]):
    """What the forward and the backward pass share."""

    cudnn: ClassVar[Callable[..., Any]]
    plain: ClassVar[Callable[..., Any]]
    laid_out_as: ClassVar[tuple[int, ...]]  # the slots whose types and layouts the results have
    callers_mask: Tensor | None = None  # which a search times, where there is one

    @abstractmethod
    def _candidates(self) -> list[Candidate]: ...

    @abstractmethod
    def _plan(self, problem: Attention, candidate: Candidate, done: int) -> Plan: ...

    def bucket(self: T, varying: str) -> T:
        task = super().bucket(varying)
        task.callers_mask = self.callers_mask
        return task

    def kernels(self, effort: str) -> Ranking:
        listed = enumerate(self._candidates())
        return Ranking.of({c: self._guess_us() * NEXT_PLACE**place for place, c in listed})

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        if not has_rivals:
            return {PLAIN: PLAIN_SLOWDOWN * self._guess_us()}
        if not vendor.has_cudnn(self.problem, self.device):
            return {}
        ways = [self.problem.nearly] if self.problem.nearly else []
        if self._is_mask_for_cudnn():
            ways.append("masked")
        time_us = CUDNN_SLOWDOWN * self._guess_us()
        return {Candidate("torch", "cudnn", (("as", way),)): time_us for way in ways}

    def plan_for(self, problem: Attention, candidate: Candidate) -> Plan:
        if candidate.backend == "triton":
            return self._plan(problem, candidate, NOTHING)
        if candidate == PLAIN:
            return Plan(())
        return self._plan(problem, self._candidates()[0], _done_by(candidate))

    def plan(self, candidate: Candidate) -> Plan:
        return self.plan_for(self.problem, candidate)

    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        return self.route_for(self.problem, candidate, where)

    def route_for(self, problem: Attention, candidate: Candidate, where: torch.device) -> Route:
        """Make the route of a candidate of PyTorch's, for tensors laid out as in `problem`."""
        if candidate == PLAIN:
            return self.plain_route
        launch = program.load(self.plan_for(problem, candidate), self.device, where)
        return partial(type(self).cudnn, _done_by(candidate), launch)

    @classmethod
    def plain_route(cls, *values: Any) -> tuple[Tensor, ...]:
        results = list(cls.plain(torch.float32, *values))
        for place, slot in enumerate(cls.laid_out_as):
            results[place] = vendor.laid_out_like(values[slot], results[place].to(values[0].dtype))
        return tuple(results)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem = self.problem
        views = (problem.q, problem.k, problem.v, problem.out)
        q, k, v, out = (random_like(view, where, generator, _strides(view)) for view in views)
        mask = _like(problem, self._mask_to_time(where))
        log_sums = q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
        return [q, k, v, mask, self._spans(mask, None), out, log_sums, q.shape[3] ** -0.5]

    def find_fault(self, values: list[Any], result: Any) -> str | None:
        """Compare the first and the last key head with fp64, each with its query heads."""
        if not all(each.isfinite().all() for each in result):
            return "it is not finite"
        problem = self.problem
        for batch, key_head in {(0, 0), (problem.batch - 1, problem.key_heads - 1)}:
            part = partial(_one_key_head, problem, batch, key_head)
            exact = type(self).plain(torch.float64, *map(part, values[:-1]), values[-1])
            if not all(map(_is_close, map(part, result), exact)):
                return "it differs from fp64"
        return None

    def _guess_us(self) -> float:
        problem = self.problem
        return START_US + roofline_us(problem.flops, problem.dram_bytes, "16-bit", self.device)

    def _is_mask_for_cudnn(self) -> bool:
        mask = self.as_given.mask
        is_aligned = not mask.misalignment_bytes and not any(s % 8 for s in mask.strides[:3])
        is_taken = mask.dtype == "i1" or (mask.dtype == self.problem.q.dtype and is_aligned)
        return is_taken and mask.strides[3] == 1

    def _mask_to_time(self, where: torch.device) -> Tensor:
        """Take the caller's, stretched if this is its bucket. With no caller, guess."""
        shape, mask = self.problem.mask.shape, self.callers_mask
        if mask is None or mask.is_meta:
            is_causal = self.problem.nearly != "unmasked" and self.problem.mask.strides[2]
            return _causal(shape, where) if is_causal else torch.ones((), device=where).bool()
        for axis, (size, wanted) in enumerate(zip(mask.shape, shape, strict=True)):
            if size != wanted:
                mask = mask.index_select(axis, torch.arange(wanted, device=where) * size // wanted)
        return mask

    def _spans(self, mask: Tensor, row_spans: Tensor | None) -> Tensor:
        problem = MaskSpans(self.problem.mask, by_key=row_spans is not None)
        *heads, lines = spans_shape(problem.mask.shape, problem.mask.strides, problem.by_key)
        spans = mask.new_empty((*heads, FIELDS, lines), dtype=torch.int32)
        launch = program.load(plan.spans(problem, self.device), self.device, mask.device)
        launch((mask, row_spans, spans))
        return spans


class ForwardTask(PassTask):
    op, version = SPEC.name, SPEC.version
    output_slots, laid_out_as = (plan.OUT, plan.LOG_SUMS), (plan.Q,)
    cudnn, plain = vendor.cudnn_forward, vendor.plain_forward

    def _candidates(self) -> list[Candidate]:
        return [_candidate(config.params()) for config in space.forward(self.problem, self.device)]

    def _plan(self, problem: Attention, candidate: Candidate, done: int) -> Plan:
        return plan.forward(problem, Config.of(candidate), self.device, done)


class GradientsTask(PassTask):
    op, version = GRADIENTS.name, GRADIENTS.version
    output_slots, laid_out_as = (plan.GRAD_Q, plan.GRAD_K, plan.GRAD_V), (plan.Q, plan.K, plan.V)
    cudnn, plain = vendor.cudnn_backward, vendor.plain_backward

    def _candidates(self) -> list[Candidate]:
        pairs = space.gradients(self.problem, self.device)
        return [_candidate([*first.params("q_"), *second.params("k_")]) for first, second in pairs]

    def _plan(self, problem: Attention, candidate: Candidate, done: int) -> Plan:
        assert isinstance(problem, Gradients)
        configs = Config.of(candidate, "q_"), Config.of(candidate, "k_")
        return plan.backward(problem, *configs, self.device, done)

    def sample_inputs(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        problem, values = self.problem, super().sample_inputs(where, generator)
        forward = plan.forward(problem, space.forward(problem, self.device)[0], self.device)
        program.load(forward, self.device, where)(values)
        views = (problem.out, problem.q, problem.k, problem.v)
        grad, *gradients = (random_like(view, where, generator, _strides(view)) for view in views)
        key_spans = self._spans(values[plan.MASK], values[plan.SPANS])
        return [*values[:-1], grad, key_spans, *gradients, values[-1]]


def _candidate(params: Sequence[tuple[str, int]]) -> Candidate:
    return Candidate("triton", "blocks", tuple(sorted(params)))


def _done_by(candidate: Candidate) -> int:
    return DONE_BY_CUDNN[dict(candidate.params)["as"]]


def _strides(view: Any) -> tuple[int, ...]:
    """Fill in the strides of the axes that are one long, which cuDNN looks at."""
    return tuple(stride or view.span for stride in dense_like(view, view.shape).strides)


def _causal(shape: Sequence[int], where: torch.device) -> Tensor:
    *_, queries, keys = shape
    return torch.ones(queries, keys, dtype=torch.bool, device=where).tril(keys - queries)


def _like(problem: Attention | MaskSpans, mask: Tensor) -> Tensor:
    """Copy a mask into the type and the layout of a problem's."""
    view, dtype = problem.mask, program.ELEMENT_TYPES[problem.mask.dtype]
    if mask.dtype is torch.bool and dtype is not torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    distinct = [size if step else 1 for size, step in zip(view.shape, view.strides, strict=True)]
    strides = [step or view.span for step in view.strides]
    copy = torch.empty_strided(distinct, strides, dtype=dtype, device=mask.device)
    return copy.copy_(mask.expand(view.shape)[tuple(map(slice, distinct))]).expand(view.shape)


def _one_key_head(problem: Attention, batch: int, key_head: int, tensor: Tensor) -> Tensor:
    """Cut a key head, or its query heads, out of a tensor that may be broadcast."""
    if len(tensor) > 1:
        tensor = tensor[batch : batch + 1]
    if tensor.shape[1] == 1:
        return tensor
    return tensor.chunk(problem.key_heads, 1)[key_head]


def _is_close(found: Tensor, exact: Tensor) -> bool:
    errors, sizes = (found - exact).norm(dim=3), exact.norm(dim=3)
    if found.dtype is torch.float32:
        return bool((errors <= LOG_SUM_TOLERANCE).all())
    # With one key in sight a gradient is 0, but for the rounding of values near 1.
    allowed = TOLERANCE * torch.finfo(found.dtype).eps * (sizes + sizes.mean()) + 1e-4
    return bool((errors <= allowed).all())
