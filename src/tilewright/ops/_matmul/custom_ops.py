"""The dense products as PyTorch operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.ops import _custom_ops
from tilewright.ops._custom_ops import Arguments, can_record, fixed, varying_axes
from tilewright.ops._matmul.gradient import differentiable
from tilewright.ops._matmul.request import Multiply, Request

PRODUCT = "(Tensor a, Tensor b, *, ScalarType? out_dtype=None, str varying='')"
SCHEMAS = {
    "mm": PRODUCT,
    "bmm": PRODUCT,
    "addmm": "(Tensor input, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1, str varying='')",
    "linear": "(Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None, "
    "Tensor? residual=None, str varying='')",
}
TENSORS = {"addmm": ("input", "a", "b"), "linear": ("x", "weight", "bias", "residual")}


def define(function: Callable[..., Tensor], multiply: Multiply) -> None:
    op = function.__name__
    _custom_ops.define(
        f"{op}{SCHEMAS[op]} -> Tensor",
        lambda *args, **kwargs: function(*args, **kwargs).contiguous(),
        partial(_empty_result, op),
        lambda arguments: differentiable(multiply, _checked(op, arguments)),
        casts=TENSORS.get(op, ("a", "b")),
    )


def record(request: Request) -> Tensor | None:
    """Calls the operator, unless that cannot stand for this call."""
    op, activation, out_dtype, a, b, bias, residual, out, alpha, beta = request
    if a is None or b is None or not can_record(a, b, bias, residual, out):
        return None
    operators: Any = torch.ops.tilewright
    varying = varying_of(request)
    if op == "linear":
        return operators.linear(  # type: ignore[no-any-return]
            a, b, bias, activation=activation, residual=residual, varying=varying
        )
    if op == "addmm":
        alpha, beta = fixed((alpha, beta))
        product = partial(operators.addmm, bias, a, b, beta=beta, alpha=alpha, varying=varying)
    else:
        product = partial(getattr(operators, op), a, b, out_dtype=out_dtype, varying=varying)
    if out is None:
        return product()  # type: ignore[no-any-return]
    fits = out.shape == request.result_shape and out.dtype == request.result_dtype
    is_cast = torch.is_autocast_enabled(a.device.type)  # which a call with `out` is not
    return out.copy_(product()) if fits and not is_cast and not request.needs_gradient else None


def varying_of(request: Request) -> str:
    a, b = request.a, request.b
    if request.op == "linear":
        return varying_axes("m" * a.dim(), a.shape[:-1])[:1] + varying_axes("nk", b.shape)
    return varying_axes("bm.", a.shape) + varying_axes("kn", b.shape)


def _checked(op: str, arguments: Arguments) -> Request:
    request = Request.of(op, arguments)
    with _custom_ops.without_guards(request):
        request.check()
    return request


def _empty_result(op: str, arguments: Arguments) -> Tensor:
    request = _checked(op, arguments)
    return request.a.new_empty(request.result_shape, dtype=request.result_dtype)
