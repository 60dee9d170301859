"""The problem that a call in a graph is going to pose."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tilewright import ops
from tilewright._compiler.nodes import hint, value
from tilewright._core.device import Device
from tilewright._tuner.task import Task
from tilewright.ops._inspection import task_of, varying_of


def task_for(op: str, arguments: dict[str, Any], device: Device) -> tuple[Task, str]:
    """At the sizes of the call that is being compiled, and with the axes that may vary.

    Raises ArgumentError where no kernel of ours is going to run.
    """
    fakes = {name: value(argument) for name, argument in arguments.items()}
    with _disable_current_modes(), torch.no_grad():
        given = {name: _described(f) if isinstance(f, Tensor) else f for name, f in fakes.items()}
        return task_of(getattr(ops, op), given, device)[0], varying_of(op, fakes)


def _described(fake: Tensor) -> Tensor:
    shape, strides = ([*map(hint, sizes)] for sizes in (fake.shape, fake.stride()))
    offset = hint(fake.storage_offset())
    span = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return torch.empty(span, dtype=fake.dtype, device="meta").as_strided(shape, strides, offset)
