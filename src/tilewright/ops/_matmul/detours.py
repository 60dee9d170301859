"""Calls that cannot go straight to a kernel."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tilewright._core import settings
from tilewright._core.errors import NoKernelError
from tilewright._gpu.probe import capturing
from tilewright.ops._custom_ops import cast
from tilewright.ops._matmul.plan import BIAS, OUT, A, B
from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.request import ROLES, Multiply, Request
from tilewright.ops._matmul.tensors import memory_of
from tilewright.ops._matmul.vendor import Route, add_epilogue


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def require_torch(op: str, subject: str) -> None:
    if "torch" not in settings.current().backends:
        raise NoKernelError(
            f"{op}: no Triton kernel can run on {subject}; "
            "add torch to the backends setting to fall back on PyTorch"
        )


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


def autocasts_on(where: torch.device) -> bool:
    return where.type in ("cuda", "cpu") and torch.is_autocast_enabled(where.type)


def autocast(multiply: Multiply, request: Request) -> Tensor:
    """Casts first, so that the result's type does not depend on which backend won."""
    request = cast_request(request)
    with torch.autocast(request.a.device.type, enabled=False):
        return multiply(*request)


def cast_request(request: Request) -> Request:
    kind = request.a.device.type
    return request._replace(**{role: cast(getattr(request, role), kind) for role in ROLES})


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
