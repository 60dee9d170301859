"""The task behind a call of a public function, found without making the call."""

from collections.abc import Mapping
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import card_for
from tilewright.ops._calls.call import Call
from tilewright.ops._calls.task import SlotTask


def task_of(
    kind: type[Call], op: str, arguments: Mapping[str, Any], card: str | Device | None
) -> tuple[SlotTask[Any], torch.device | None]:
    """And where it would run; None if the card is only described."""
    call = checked(kind.of(op, arguments))
    if not call.has_kernels:
        raise ArgumentError(f"{op}: {call.values[0].dtype} goes to PyTorch, so nothing is chosen")
    if call.is_trivial:
        raise ArgumentError(f"{op}: a size is zero, so no kernel runs")
    device, where = card_for(call.values[0].device, card)
    return rewritten(call.in_forward if call.needs_gradient else call).task(device), where


def checked(call: Call) -> Call:
    """As autocast leaves it."""
    call = type(call)(call.op, *call.cast((*call.options.values(),), (*call.values,)))
    call.check()
    return call


def rewritten(call: Call) -> Call:
    while rewriting := call.rewriting():
        call = type(call)(call.op, [*call.options.values()], rewriting[0](*call.values))
    return call
