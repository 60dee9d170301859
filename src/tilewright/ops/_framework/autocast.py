"""An op's arguments are cast as autocast casts those of its PyTorch expression."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def dtype_for(first: Any) -> torch.dtype | None:
    """Autocast wants this type on the argument's device. It is None if autocast is off."""
    kind = first.device.type if isinstance(first, Tensor) else ""
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def cast(value: Any, dtype: torch.dtype | None) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float and value.dtype is not torch.float64 else value


def switched_off(first: Tensor, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if dtype_for(first) is None:
        return call(*args, **kwargs)
    with torch.autocast(first.device.type, enabled=False):
        return call(*args, **kwargs)
