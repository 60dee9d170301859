"""These are the public dense products."""

import torch
from torch import Tensor

from tilewright.ops._framework.dispatch import define, run
from tilewright.ops._matmul.call import AddmmCall, BmmCall, LinearCall, MmCall, kinds_of_factor


def mm(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """This computes `a @ b` for `a` of [M, K] and `b` of [K, N], with any strides."""
    return run(MmCall, "mm", (out_dtype,), a, b, None, None, out, 1, 1)


def bmm(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """This computes `a @ b` for `a` of [B, M, K] and `b` of [B, K, N], with any strides."""
    return run(BmmCall, "bmm", (out_dtype,), a, b, None, None, out, 1, 1)


def addmm(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """This computes `beta * input + alpha * (a @ b)`. `input` is not read if `beta` is 0."""
    kinds = kinds_of_factor(alpha, beta)
    return run(AddmmCall, "addmm", (kinds,), a, b, input, None, out, alpha, beta)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """This gives `activation(x @ weight.T + bias) + residual`. `x` is [..., K] and `weight` [N, K].

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu".
    """
    return run(LinearCall, "linear", (activation,), x, weight, bias, residual, None, 1, 1)


define(MmCall, mm)
define(BmmCall, bmm)
define(AddmmCall, addmm)
define(LinearCall, linear)
