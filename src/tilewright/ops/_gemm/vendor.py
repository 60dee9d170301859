"""PyTorch's candidates and the references finish a product with these."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewright.ops._gemm.activation import activation_named


def apply_epilogue(
    result: Tensor, activation: str | None, residual: Tensor | None = None
) -> Tensor:
    """`result` is left alone: it may be a shard's partial sum, or saved by a checkpoint."""
    if (found := activation_named(activation)) and not found.is_last:
        result = found.pytorch(torch, result)
    result = result if residual is None else result + residual
    return found.pytorch(torch, result) if found and found.is_last else result


def epilogue_in_place(activation: str | None) -> Callable[[Tensor, Tensor | None], Tensor]:
    """The function takes a plain result that needs no gradient, and a residual or None."""
    if (found := activation_named(activation)) is None:
        return _add
    activate = partial(found.in_place or (lambda _, x: x.copy_(found.pytorch(torch, x))), torch)
    if found.is_last:
        return lambda result, residual: activate(_add(result, residual))
    return lambda result, residual: _add(activate(result), residual)


def _add(result: Tensor, residual: Tensor | None) -> Tensor:
    return result if residual is None else result.add_(residual)
