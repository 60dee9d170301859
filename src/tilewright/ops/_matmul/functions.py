"""The public functions."""

import torch
from torch import Tensor

from tilewright.ops._matmul import custom_ops
from tilewright.ops._matmul.dispatch import multiply


def mm(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`a @ b` for `a` of [M, K] and `b` of [K, N], with any strides."""
    return multiply("mm", None, out_dtype, a, b, None, None, out)


def bmm(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`a @ b` for `a` of [B, M, K] and `b` of [B, K, N], with any strides."""
    return multiply("bmm", None, out_dtype, a, b, None, None, out)


def addmm(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * input + alpha * (a @ b)`. `input` broadcasts, and is not read if `beta` is 0."""
    return multiply("addmm", None, None, a, b, input, None, out, alpha, beta)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual` for `x` of [..., K] and `weight` of [N, K].

    `activation` is None, "relu", "gelu", "gelu_tanh" or "silu".
    """
    return multiply("linear", activation, None, x, weight, bias, residual)


for function in (mm, bmm, addmm, linear):
    custom_ops.define(function, multiply)
