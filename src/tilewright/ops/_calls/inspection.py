"""The task behind a call of a public function, found without making the call."""

from collections.abc import Mapping
from typing import Any

import torch

from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import card_for
from tilewright.ops._calls.call import Call
from tilewright.ops._calls.task import SlotTask


def task_of(
    kind: type[Call], op: str, arguments: Mapping[str, Any], card: str | None
) -> tuple[SlotTask[Any], torch.device | None]:
    """And where it would run; None if the card is only described."""
    call = kind.of(op, arguments)
    call.check()
    if not call.has_kernels:
        raise ArgumentError(f"{op}: {call.values[0].dtype} goes to PyTorch, so nothing is chosen")
    if call.is_trivial:
        raise ArgumentError(f"{op}: a size is zero, so no kernel runs")
    device, where = card_for(call.values[0].device, card)
    return rewritten(call).task(device), where


def rewritten(call: Call) -> Call:
    while rewriting := call.rewriting():
        call = type(call)(call.op, [*call.options.values()], rewriting[0](*call.values))
    return call
