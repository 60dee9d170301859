"""Finds the problem that a call in a graph is going to pose, from its fake tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewright._compiler.nodes import value
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._torch.machinery import without_modes
from tilewright._torch.symbolic import hint, varying
from tilewright._tuner.buckets import foresee
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright.ops._framework.dispatch import CALLS
from tilewright.ops._framework.inspection import task_of
from tilewright.ops._fused.families import MAX_NORM_ROWS


def task_for(op: str, arguments: dict[str, Any], device: Device) -> tuple[Task[Any], str]:
    """Make the task for the sizes of the call being compiled, and name the axes that may vary.

    Raises ArgumentError where no kernel of ours is going to run.
    """
    fakes = {name: value(argument) for name, argument in arguments.items()}
    with without_modes(), torch.no_grad():
        given = {name: _described(f) if isinstance(f, Tensor) else f for name, f in fakes.items()}
        return task_of(op, given, device)[0], CALLS[op].varying_axes(CALLS[op].of(op, fakes).values)


def outlook_of(task: Task[Any], varying: str) -> Outlook:
    """Say what is going to choose a call's candidate when the graph runs."""
    with settings.overriding(varying=varying, buckets=True):
        return foresee(task)


def pays(task: Task[Any], outlook: Outlook, needs_lead: bool = True) -> bool:
    """Whether a kernel of ours can run a task, and is going to race PyTorch's form of it.

    Only where nothing is ever timed does the model decide: if it `needs_lead`, ours must lead.
    """
    config = settings.current()
    if "triton" not in config.backends or not task.count_kernels(config.effort):
        return False
    if outlook is not Outlook.MODEL or not needs_lead or task.device.interpreted:
        return True
    return task.rank(config.backends, config.effort)[0].candidate.backend == "triton"


def has_few_rows(matrix: Node) -> bool:
    """Rows that vary count as many, or the graph would depend on the call that it was traced at."""
    rows = value(matrix).shape[0]
    return not varying("m", [rows]) and hint(rows) <= MAX_NORM_ROWS


def _described(fake: Tensor) -> Tensor:
    shape, strides = ([*map(hint, sizes)] for sizes in (fake.shape, fake.stride()))
    offset = hint(fake.storage_offset())
    span = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return torch.empty(span, dtype=fake.dtype, device="meta").as_strided(shape, strides, offset)
