"""The task behind a call of a public function, found without making the call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilewright._core.device import STAND_IN_CARD, named
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import probe
from tilewright._gpu.program import DTYPE_NAMES
from tilewright.ops._matmul import detours
from tilewright.ops._matmul.dispatch import task_for
from tilewright.ops._matmul.request import PARAMETER_NAMES, Request
from tilewright.ops._matmul.task import MatmulTask


def task_of(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], card: str | None
) -> tuple[MatmulTask, torch.device | None]:
    """And where it would run; None if the card is only described."""
    request = _request(function, args, kwargs)
    here = None if card is not None else probe(request.a.device)
    device = here or named(STAND_IN_CARD if card is None else card)
    task = task_for(request, device) or task_for(detours.flat_request(request), device)
    assert task is not None
    return task, request.a.device if here else None


def _request(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Request:
    op = function.__name__
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise ArgumentError(f"{op}: {error}") from None
    roles = {name: role for role, name in PARAMETER_NAMES.get(op, {}).items()}
    fields: dict[str, Any] = dict.fromkeys(Request._fields) | {"op": op, "alpha": 1, "beta": 1}
    request = Request(**fields | {roles.get(name, name): value for name, value in given.items()})
    if (
        request.out is None
        and torch.is_tensor(request.a)
        and detours.autocasts_on(request.a.device)
    ):
        request = detours.cast_request(request)
    request.check()
    if request.a.dtype not in DTYPE_NAMES:
        raise ArgumentError(f"{op}: {request.a.dtype} goes to PyTorch, so nothing is chosen")
    if request.is_trivial:
        raise ArgumentError(f"{op}: a size or `alpha` is zero, so no kernel runs")
    if request.needs_gradient:  # then the product runs alone
        return request._replace(activation=None, bias=None, residual=None, alpha=1, beta=1)
    return request if request.out is None or request.out.numel() else request._replace(out=None)
