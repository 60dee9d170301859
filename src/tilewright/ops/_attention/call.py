"""The calls of attention's three private ops. A mask has four axes here, the last two in full."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.problem import VECTOR_BYTES, View
from tilewright._core.trial import Candidate
from tilewright._gpu.probe import capturing
from tilewright._torch.symbolic import varying
from tilewright._tuner.buckets import bucket_of, foresee
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Route, Task
from tilewright.ops._attention import plan, vendor
from tilewright.ops._attention.kernels.arguments import FIELDS, FIRST, KIND, LAST, RANGE
from tilewright.ops._attention.problem import Attention, Gradients, MaskSpans, spans_shape
from tilewright.ops._attention.task import PLAIN, ForwardTask, GradientsTask, PassTask, SpansTask
from tilewright.ops._framework.call import Call, Result, Rewriting, Values
from tilewright.ops._framework.tensors import view_of

MAX_TOKEN_STRIDE = 2**23  # so that an offset within a block fits 32 bits
MOST = 0.5  # of the rows


class StridedCall(Call):
    """A call whose results' layouts follow those of its inputs."""

    follows_strides = True

    def result_like(self, name: str, shape: Any) -> Result:
        like = self.tensors[name]
        return Result(tuple(shape), like.dtype, vendor.strides_like(like, shape))


class SpansCall(StridedCall):
    """Finds the spans of a mask's rows or, given those, of its columns."""

    slots, required = ("mask", "row_spans", "out"), ("mask",)
    parameters = "Tensor mask, Tensor? row_spans=None, *"
    has_kernels = can_be_invariant = True

    def check_arguments(self) -> None:
        self.check_rank("mask", 4)

    @property
    def results(self) -> list[Result]:
        mask = self.tensors["mask"]
        *heads, lines = spans_shape(mask.shape, mask.stride(), "row_spans" in self.tensors)
        return [Result((*heads, FIELDS, lines), torch.int32)]

    def task(self, device: Device) -> SpansTask:
        problem = MaskSpans(view_of(View, self.tensors["mask"]), "row_spans" in self.tensors)
        return SpansTask(problem, device)

    def plain_route(self) -> Route:
        return vendor.plain_spans


class PassCall(StridedCall):
    """What the two passes share.

    `place` tells the masks of a graph apart, as their shapes may not. It only keeps their routes
    apart, so that each goes by its own mask.
    """

    scalars: ClassVar[dict[str, float]] = {"scale": 1.0}
    is_optional = True
    task_kind: ClassVar[type[PassTask]]

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying("b.q.", values[0].shape) + varying("k.", values[1].shape)

    @classmethod
    def traced(cls, values: Values) -> dict[str, Any]:
        return super().traced(values) | {"scale": values[-1]}

    def check_arguments(self) -> None:
        for name in self.required:
            self.check_rank(name, 4)

    def rewriting(self) -> Rewriting | None:
        """Copy the tensors that the kernels cannot read as they are."""
        if all(map(is_readable, self.values[:3])):
            return None
        return lambda *values: (*map(readable, values[:3]), *values[3:]), None

    def problem(self) -> Attention:
        q, k, v = (view_of(View, readable(heads)) for heads in self.values[:3])
        return Attention(q, k, v, view_of(View, self.values[plan.MASK]))

    def task(self, device: Device) -> PassTask:
        problem = self.problem()
        task = self.task_kind(problem, device)
        if nearly := self._nearly(task):
            special = self.task_kind(replace(problem, nearly=nearly), device)
            task = task if foresee(special) is Outlook.NOTHING else special
        task.callers_mask = self.values[plan.MASK]
        return task

    def plain_route(self) -> Route:
        return self.task_kind.plain_route

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        assert isinstance(task, PassTask)
        return task.route_for(task.as_given, candidate, self.values[0].device)

    def _nearly(self, task: PassTask) -> str:
        """Say whether cuDNN with no mask would get most rows right.

        This waits for the GPU, as a search does, but only in a shape's first call. Sizes that vary
        are left out, as cuDNN takes a long time over each new one.
        """
        problem, spans, config = task.problem, self.values[plan.SPANS], settings.current()
        may_race = "torch" in config.backends and not task.must_repeat()
        if not (may_race and vendor.has_cudnn(problem, task.device)):
            return ""
        if config.varying or bucket_of(task) is not task:
            return ""
        if spans is None or not spans.is_cuda or capturing(spans.device):
            return ""
        first, last, kind = (spans[:, :, field].cpu() for field in (FIRST, LAST, KIND))
        ends = {"unmasked": torch.tensor(problem.keys, device="cpu")}
        if problem.queries == problem.keys == spans.shape[3]:
            ends["causal"] = 1 + torch.arange(problem.keys, device="cpu")
        for name, end in ends.items():
            if ((kind == RANGE) & (first == 0) & (last == end)).float().mean() > MOST:
                return name
        return ""


class ForwardCall(PassCall):
    """Gives the result, and the logarithms of the softmax's sums if it `trains`."""

    slots = ("q", "k", "v", "mask", "spans", "out", "log_sums")
    required, outputs = slots[:5], slots[5:]
    option_names = ("trains", "place")
    parameters = (
        "Tensor q, Tensor k, Tensor v, Tensor mask, Tensor spans, *, float scale, bool trains, "
        "int place=0"
    )
    task_kind = ForwardTask

    @property
    def results(self) -> list[Result]:
        rows = self.tensors["q"].shape[:3]
        out = self.result_like("q", (*rows, self.tensors["v"].shape[3]))
        return [out, Result((*rows, 1), torch.float32)]

    def flops(self) -> int:
        return forward_flops(*self.values[:3])

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        if candidate == PLAIN and not self.options["trains"]:
            return _without_sums
        return super().torch_route(task, candidate)


class GradientsCall(PassCall):
    slots = (*ForwardCall.slots, "grad", "key_spans", "grad_q", "grad_k", "grad_v")
    required, outputs = slots[:9], slots[9:]
    option_names = ("place",)
    parameters = f"{', '.join(f'Tensor {name}' for name in required)}, *, float scale, int place=0"
    task_kind = GradientsTask

    @property
    def results(self) -> list[Result]:
        return [self.result_like(name, self.tensors[name].shape) for name in "qkv"]

    def flops(self) -> int:
        return 5 * forward_flops(*self.values[:3]) // 2

    def rewriting(self) -> Rewriting | None:
        """The result must lie as the forward pass leaves it, and its gradient be readable."""
        q, out, grad = (self.values[slot] for slot in (plan.Q, plan.OUT, plan.GRAD))
        if vendor.is_laid_out_like(q, out) and is_readable(grad):
            return super().rewriting()

        def relaid(*values: Any) -> list[Any]:
            changed = list(values)
            changed[plan.OUT] = vendor.laid_out_like(values[plan.Q], values[plan.OUT])
            changed[plan.GRAD] = readable(values[plan.GRAD])
            return changed

        return relaid, None

    def problem(self) -> Gradients:
        given = super().problem()
        return Gradients(
            given.q, given.k, given.v, given.mask, grad=view_of(View, self.values[plan.GRAD])
        )


def forward_flops(q: Tensor, k: Tensor, v: Tensor) -> int:
    """Count as PyTorch does, as if nothing were hidden."""
    return 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def is_readable(heads: Tensor) -> bool:
    steps = [step for size, step in zip(heads.shape[:3], heads.stride(), strict=False) if size > 1]
    are_aligned = all(step and not step % plan.UNIT for step in steps)
    is_near = heads.shape[2] == 1 or heads.stride(2) < MAX_TOKEN_STRIDE
    return are_aligned and is_near and heads.stride(3) == 1 and not heads.data_ptr() % VECTOR_BYTES


def readable(heads: Tensor) -> Tensor:
    return heads if is_readable(heads) else vendor.laid_out_like(heads, heads)


def _without_sums(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *others: Any) -> Any:
    out = vendor.laid_out_like(q, vendor.pytorchs(q, k, v, mask, False, others[-1]))
    return out, q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
