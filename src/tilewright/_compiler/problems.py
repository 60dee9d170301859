"""A call in a graph is going to pose a problem, which this finds from its fake tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewright._compiler.nodes import value
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._torch.machinery import without_modes
from tilewright._torch.symbolic import hint, varying
from tilewright._tuner.choose import is_settled
from tilewright._tuner.task import Task
from tilewright.ops._framework.dispatch import CALLS
from tilewright.ops._framework.inspection import task_of
from tilewright.ops._fused.space import MAX_NORM_ROWS


def task_for(op: str, arguments: dict[str, Any], device: Device) -> tuple[Task[Any], str]:
    """The task has the sizes of the call being compiled, and comes with the axes that may vary.

    Raises ArgumentError where no kernel of ours is going to run.
    """
    fakes = {name: value(argument) for name, argument in arguments.items()}
    with without_modes(), torch.no_grad():
        given = {name: _described(f) if isinstance(f, Tensor) else f for name, f in fakes.items()}
        return task_of(op, given, device)[0], CALLS[op].varying_axes(CALLS[op].of(op, fakes).values)


def pays(task: Task[Any], needs_lead: bool = True) -> bool:
    """Some kernel of ours can run it, and will then race PyTorch's form.

    Only where nothing is ever timed does the model decide: if it `needs_lead`, ours must lead.
    """
    config = settings.current()
    ranking = task.rank(config.backends, config.effort)
    if not any(estimate.candidate.backend == "triton" for estimate in ranking):
        return False
    races = config.mode != "predict" and not task.must_repeat()
    leads = task.device.interpreted or ranking[0].candidate.backend == "triton"
    return races or leads or not needs_lead


def is_stored(task: Task[Any], axes: str) -> bool:
    """In a pinned mode a graph takes the form that the store was tuned for, whichever release's."""
    with settings.overriding(varying=axes, buckets=True):
        return is_settled(task)


def has_few_rows(matrix: Node) -> bool:
    """Rows that vary count as many, or the graph would depend on the call that it was traced at."""
    rows = value(matrix).shape[0]
    return not varying("m", [rows]) and hint(rows) <= MAX_NORM_ROWS


def _described(fake: Tensor) -> Tensor:
    shape, strides = ([*map(hint, sizes)] for sizes in (fake.shape, fake.stride()))
    offset = hint(fake.storage_offset())
    span = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return torch.empty(span, dtype=fake.dtype, device="meta").as_strided(shape, strides, offset)
