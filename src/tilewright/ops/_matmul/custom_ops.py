"""The dense products as PyTorch operators."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from tilewright.ops import _custom_ops
from tilewright.ops._custom_ops import Arguments, dtype_name, fixed, operator_for, varying_axes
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
        function,
        partial(_empty_result, op),
        lambda arguments, result: 2 * result.numel() * Request.of(op, arguments).a.shape[-1],
        lambda arguments: differentiable(multiply, _checked(op, arguments)),
        casts=TENSORS.get(op, ("a", "b")),
        may_come_strided=True,
    )


def can_record(request: Request) -> bool:
    """Whether the operator can stand for this call."""
    a, b, out = request.a, request.b, request.out
    if a is None or b is None or not _custom_ops.can_record(*request.slots):
        return False
    if out is None:
        return True
    fits = out.shape == request.result_shape and out.dtype == request.result_dtype
    return fits and not request.needs_gradient


def record(request: Request) -> Tensor:
    """Calls the operator. Dynamo traces this."""
    op, activation, out_dtype, a, b, bias, residual, out, alpha, beta = request
    operator, traced = (
        operator_for(op),
        {"varying": varying_of(request), "traced_dtype": dtype_name(a)},
    )
    result: Tensor
    if op == "linear":
        result = operator(a, b, bias, activation=activation, residual=residual, **traced)
    elif op == "addmm":
        alpha, beta = fixed((alpha, beta))
        result = operator(bias, a, b, beta=beta, alpha=alpha, **traced)
    else:
        result = operator(a, b, out_dtype=out_dtype, **traced)
    return result if out is None else out.copy_(result)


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
