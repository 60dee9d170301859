"""`task_of` finds the task behind a call of a public function, without making the call."""

from collections.abc import Mapping
from typing import Any

import torch

from tilewright import ops
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import card_for
from tilewright._tuner.task import Task
from tilewright.ops._framework.call import Call
from tilewright.ops._framework.dispatch import CALLS


def task_of(
    op: str, arguments: Mapping[str, Any], card: str | Device | None
) -> tuple[Task[Any], torch.device | None]:
    """The place where it would run comes with it, and is None if the card is only described."""
    if op not in CALLS:
        getattr(ops, op)  # loads it
    if op not in CALLS:
        raise ArgumentError(f"{op} chooses no kernel, so there is nothing to explain")
    call = checked(CALLS[op].of(op, arguments))
    if not call.has_kernels:
        raise ArgumentError(f"{op}: {call.values[0].dtype} goes to PyTorch, so nothing is chosen")
    if call.is_trivial:
        raise ArgumentError(f"{op}: a size or a factor is zero, so no kernel runs")
    device, where = card_for(call.values[0].device, card)
    return rewritten(call.in_forward if call.needs_gradient else call).task(device), where


def checked(call: Call) -> Call:
    """The call is checked as autocast leaves it."""
    call = type(call)(call.op, *call.cast((*call.options.values(),), (*call.values,)))
    call.check()
    return call


def rewritten(call: Call) -> Call:
    while rewriting := call.rewriting():
        call = type(call)(call.op, [*call.options.values()], rewriting[0](*call.values))
    return call
