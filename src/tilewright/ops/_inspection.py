"""The task behind a call of any public function, found without making the call."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from tilewright import ops
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._tuner.task import Task
from tilewright.ops._calls import inspection
from tilewright.ops._matmul import custom_ops
from tilewright.ops._matmul import inspection as dense_inspection
from tilewright.ops._matmul.request import Request


def task_of(
    function: Callable[..., Any], arguments: Mapping[str, Any], card: str | Device | None
) -> tuple[Task, torch.device | None]:
    """And where it would run; None if the card is only described."""
    name = function.__name__
    if (calls := _calls(function)) is None:
        return dense_inspection.task_of(name, arguments, card)
    if name not in calls:
        raise ArgumentError(f"{name} chooses no kernel, so there is nothing to explain")
    return inspection.task_of(calls[name], name, arguments, card)


def varying_of(op: str, arguments: Mapping[str, Any]) -> str:
    """The axes whose sizes are symbolic."""
    if (calls := _calls(getattr(ops, op))) is None:
        return custom_ops.varying_of(Request.of(op, arguments))
    return calls[op].varying_axes(*calls[op].of(op, arguments).values[:2])  # type: ignore[no-any-return]


def _calls(function: Callable[..., Any]) -> Any:
    """None for the dense products."""
    return getattr(sys.modules[function.__module__], "CALLS", None)


def task_for_problem(op: str, problem: Any, device: Device) -> Any:
    """`op` is as the store's keys have it."""
    (kind,) = (
        kind
        for kind in vars(import_module(f"{ops.__name__}._{op}.task")).values()
        if isinstance(kind, type) and getattr(kind, "op", None) == op
    )
    return kind(replace(problem, tf32=problem.tf32 and device.has_tf32), device)
