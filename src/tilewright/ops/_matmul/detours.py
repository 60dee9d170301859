"""Calls that cannot go straight to a kernel."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._core import settings
from tilewright._core.errors import ArgumentError, NoKernelError
from tilewright._gpu.probe import capturing
from tilewright.ops import _autocast
from tilewright.ops._matmul.plan import BIAS, OUT, A, B
from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.request import Multiply, Request
from tilewright.ops._matmul.tensors import memory_of
from tilewright.ops._matmul.vendor import Route, add_epilogue, apply_epilogue


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def require_torch(op: str, subject: str) -> None:
    if "torch" not in settings.current().backends:
        raise NoKernelError(
            f"{op}: no Triton kernel can run on {subject}; "
            "add torch to the backends setting to fall back on PyTorch"
        )


def naming_the_type(op: str, name: str, route: Route) -> Route:
    """For a type that we have no kernel for, and PyTorch perhaps none either."""

    def run(*values: Any) -> Tensor:
        try:
            return route(*values)
        except NotImplementedError as error:
            found = f"has dtype {values[0].dtype}, which PyTorch does not take here either"
            raise ArgumentError(f"{op}: `{name}` {found}: {error}") from None

    return run


def until(
    is_due: Callable[[], bool], route: Route, forget: Callable[[], None], again: Route
) -> Route:
    """Background mode's route, which gives way to a search once the candidates have compiled."""
    calls = count()

    def run(*values: Any) -> Tensor:
        if not next(calls) or not is_due() or capturing(values[0].device):
            return route(*values)
        forget()
        return again(*values)

    return run


def autocast(route: Callable[[Request], Tensor], request: Request) -> Tensor:
    """Casts first, so that the result's type does not depend on which backend won."""
    result = route(cast := cast_request(request))
    if request.residual is None or cast.residual is not None:
        return result
    return _autocast.add_residual(request.op, result, request.residual)


def is_autocast(request: Request) -> bool:
    return request.out is None and _autocast.dtype_for(request.a) is not None


def cast_request(request: Request) -> Request:
    """As autocast leaves it, and without a residual that has to be added afterwards."""
    op, activation, out_dtype, a, b, bias, residual, out, alpha, beta = request
    dtype = _autocast.dtype_for(a) if out is None else None
    # PyTorch casts nothing for a product with an `out_dtype`.
    if dtype is None or (out_dtype is not None and a.dtype == getattr(b, "dtype", None)):
        return request
    a, b, bias = (_autocast.cast(tensor, dtype) for tensor in (a, b, bias))
    residual = None if _autocast.stays_apart(residual, a) else residual
    return Request(op, activation, out_dtype, a, b, bias, residual, out, alpha, beta)


def plain_route(request: Request) -> Route:
    """In PyTorch's ordinary operations, none in place, which work for any tensors on any device."""
    op, activation, out_dtype = request[:3]
    if op == "linear":
        return partial(_plain_linear, activation)
    if op == "addmm":
        return lambda a, b, bias, _, out, alpha, beta: torch.addmm(
            bias, a, b, beta=beta, alpha=alpha, out=out
        )
    product: Multiply = getattr(torch, op)
    if out_dtype in (None, request.a.dtype):
        if request.out is None:
            return lambda a, b, *_: product(a, b)
        return lambda a, b, _, __, out, *___: product(a, b, out=out)

    def converting(
        a: Tensor, b: Tensor, _: None, __: None, out: Tensor | None, *___: Any
    ) -> Tensor:
        result = product(a.float(), b.float())
        return result.to(out_dtype) if out is None else out.copy_(result)

    return converting


def _plain_linear(
    activation: str | None, x: Tensor, weight: Tensor, bias: Any, residual: Any, *_: Any
) -> Tensor:
    if bias is not None and bias.dim() > 1:  # PyTorch broadcasts these only for some inputs
        return apply_epilogue(functional.linear(x, weight) + bias, activation, residual)
    return apply_epilogue(functional.linear(x, weight, bias), activation, residual)


def guard_overlap(route: Route, problem: Matmul) -> Route:
    """Tiles are written while others are still being read, so `out` may not overlap an input."""
    out_bytes = problem.out.span * problem.out.item_bytes
    inputs = {A: problem.a, B: problem.b, BIAS: problem.bias}
    spans = [(slot, op.span * op.item_bytes) for slot, op in inputs.items() if op]

    def run(*values: Any) -> Any:
        out = values[OUT]
        start = out.data_ptr()
        for slot, span_bytes in spans:
            if -out_bytes < start - values[slot].data_ptr() < span_bytes:
                values = (*values[:slot], _twin(values[slot]), *values[slot + 1 :])
        torch.autograd.graph.increment_version(out)
        return route(*values)

    return run


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, so that the same kernel can read it."""
    lead = tensor.data_ptr() % 16 // tensor.element_size()
    memory = memory_of(tensor)
    storage = tensor.new_empty(lead + len(memory))
    storage[lead:] = memory
    return storage.as_strided(tensor.shape, tensor.stride(), lead)


def without_product(request: Request) -> Tensor:
    """As in BLAS, a factor of zero means that its operands are not read."""
    result = request.a.new_zeros(request.result_shape, dtype=request.result_dtype)
    if request.bias is not None and request.beta != 0:
        result.add_(request.bias, alpha=request.beta)
    result = add_epilogue(result, request.activation, request.residual)
    return result if request.out is None else request.out.copy_(result)


def flattened(multiply: Multiply, request: Request) -> Tensor:
    """linear, for leading dimensions that no single stride describes."""
    return multiply(*flat_request(request)).view(request.result_shape)


def flat_request(request: Request) -> Request:
    shape = request.result_shape
    copies: dict[str, Any] = {
        role: (tensor if role == "a" else tensor.expand(shape)).flatten(0, -2)
        for role, tensor in request.tensors.items()
        if role != "b"
    }
    return request._replace(**copies)
