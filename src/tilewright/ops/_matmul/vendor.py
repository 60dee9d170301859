"""PyTorch's own routes: candidates like any other, and what runs where our kernels cannot."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright.ops._matmul.problem import ADD_RELU, Matmul

CUBLAS = Candidate("torch", "cublas")
CUBLASLT = Candidate("torch", "cublaslt")

IN_PLACE: dict[str, Callable[[Tensor], Any]] = {
    "relu": torch.relu_,
    "gelu": lambda x: torch.ops.aten.gelu_.default(x),
    "gelu_tanh": lambda x: torch.ops.aten.gelu_.default(x, approximate="tanh"),
    "silu": lambda x: functional.silu(x, inplace=True),
}

ACTIVATE: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

# Takes a, b, bias, residual, out (or None), alpha and beta, as a kernel's slots do.
Route = Callable[..., Tensor]


def candidates(problem: Matmul, device: Device) -> list[Candidate]:
    bias = problem.bias
    # cuBLASLt's GELU is the tanh form, so it cannot stand in for the exact one.
    fusable = (
        problem.activation in ("relu", "gelu_tanh")
        and bias is not None
        and bias.strides == (0, 0, 1)
        and problem.batch == 1
        and not device.interpreted
    )
    return [CUBLAS, CUBLASLT] if fusable else [CUBLAS]


def route(candidate: Candidate, activation: str | None, out_dtype: torch.dtype) -> Route:
    fused = candidate == CUBLASLT

    def run(
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor | None,
        alpha: float,
        beta: float,
    ) -> Tensor:
        if fused and bias is not None:
            result = torch._addmm_activation(bias, a, b, use_gelu=activation != "relu", out=out)
            return add_epilogue(result, None, residual)
        if bias is not None:
            result = torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
        elif out_dtype is a.dtype:
            result = (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out=out)
            if alpha != 1:
                result *= alpha
        else:
            result = _converting_product(a, b, out, out_dtype)
        return add_epilogue(result, activation, residual)

    return run


def linear_route(candidate: Candidate, activation: str | None, out_dtype: torch.dtype) -> Route:
    """As `route`, for an input of any rank and a weight of [N, K]."""
    flat = route(candidate, activation, out_dtype)

    def fused(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *_: Any) -> Tensor:
        vector = bias.as_strided((len(weight),), (1,))
        result = flat(x.view(-1, x.shape[-1]), weight.T, vector, None, None, 1, 1)
        return add_epilogue(result.view(*x.shape[:-1], -1), None, residual)

    def eager(x: Tensor, weight: Tensor, bias: Any, residual: Tensor | None, *_: Any) -> Tensor:
        if bias is not None and bias.dim() > 1:  # PyTorch broadcasts these only for some inputs
            return add_epilogue(functional.linear(x, weight).add_(bias), activation, residual)
        return add_epilogue(functional.linear(x, weight, bias), activation, residual)

    return fused if candidate == CUBLASLT else eager


def apply_epilogue(result: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    """Leaves `result` alone: it may be a shard's partial sum, or saved by a checkpoint."""
    if activation == ADD_RELU:
        return apply_epilogue(result, None, residual).relu()
    if activation is not None:
        result = ACTIVATE[activation](result)
    return result if residual is None else result + residual


def add_epilogue(result: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    """In place, for a plain tensor that needs no gradient."""
    if activation == ADD_RELU:
        return add_epilogue(result, None, residual).relu_()
    if activation is not None:
        IN_PLACE[activation](result)
    return result if residual is None else result.add_(residual)


def _converting_product(a: Tensor, b: Tensor, out: Tensor | None, dtype: torch.dtype) -> Tensor:
    multiply: Any = torch.mm if a.dim() == 2 else torch.bmm
    if a.is_cuda and a.dtype is not torch.float32:
        direct = {"out": out} if out is not None and dtype is torch.float32 else {}
        product: Tensor = multiply(a, b, out_dtype=torch.float32, **direct)
    else:
        product = multiply(a.float(), b.float())
    return product.to(dtype) if out is None else out.copy_(product)
