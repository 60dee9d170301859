"""The task behind a call of a public function, found without making the call."""

from collections.abc import Mapping
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import card_for
from tilewright._gpu.program import DTYPE_NAMES
from tilewright.ops._matmul import detours
from tilewright.ops._matmul.dispatch import task_for
from tilewright.ops._matmul.request import Request
from tilewright.ops._matmul.task import MatmulTask


def task_of(
    op: str, arguments: Mapping[str, Any], card: str | Device | None
) -> tuple[MatmulTask, torch.device | None]:
    """And where it would run; None if the card is only described."""
    request = _request(op, arguments)
    device, where = card_for(request.a.device, card)
    task = task_for(request, device) or task_for(detours.flat_request(request), device)
    assert task is not None
    return task, where


def _request(op: str, given: Mapping[str, Any]) -> Request:
    request = detours.cast_request(Request.of(op, given))
    request.check()
    if request.a.dtype not in DTYPE_NAMES:
        raise ArgumentError(f"{op}: {request.a.dtype} goes to PyTorch, so nothing is chosen")
    if request.is_trivial:
        raise ArgumentError(f"{op}: a size or `alpha` is zero, so no kernel runs")
    if request.needs_gradient:  # then the product runs alone
        return request._replace(activation=None, bias=None, residual=None, alpha=1, beta=1)
    return request if request.out is None or request.out.numel() else request._replace(out=None)
