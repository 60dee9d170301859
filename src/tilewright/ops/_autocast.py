"""Casts an op's arguments as autocast casts those of the PyTorch expression that it stands for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright.ops._matmul.problem import broadcasts_to


def dtype_for(first: Any) -> torch.dtype | None:
    """The type that autocast wants on this argument's device; None if it is off."""
    kind = first.device.type if isinstance(first, Tensor) else ""
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def cast(value: Any, dtype: torch.dtype) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float and value.dtype is not torch.float64 else value


def switched_off(
    first: Tensor, call: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    if dtype_for(first) is None:
        return call(*args, **kwargs)
    with torch.autocast(first.device.type, enabled=False):
        return call(*args, **kwargs)


def stays_apart(residual: Any, first: Tensor) -> bool:
    """Autocast never casts an addend, so a kernel takes only one of its inputs' type."""
    return isinstance(residual, Tensor) and residual.dtype is not first.dtype


def add_residual(op: str, result: Tensor, residual: Tensor) -> Tensor:
    if residual.device != result.device or not broadcasts_to(residual.shape, result.shape):
        found = f"of shape {list(residual.shape)} on {residual.device}"
        wanted = f"{list(result.shape)} on {result.device}"
        raise ArgumentError(f"{op}: `residual` {found} does not broadcast to {wanted}")
    return result + residual
