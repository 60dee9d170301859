"""PyTorch's routes for the dense products take a, b, bias, residual, out, alpha and beta."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch import kernels as torch_kernels
from tilewright._tuner.task import Route
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._gemm.vendor import apply_epilogue, epilogue_in_place

CUBLAS = Candidate("torch", "cublas")
CUBLASLT = Candidate("torch", "cublaslt")


def candidates(problem: Matmul, device: Device) -> list[Candidate]:
    found, bias = activation_named(problem.activation), problem.bias
    is_row = bias is not None and bias.strides == (0, 0, 1) and problem.batch == 1
    fuses = found and found.vendor and is_row and not device.interpreted
    return [CUBLASLT, CUBLAS] if fuses and torch_kernels.has("addmm_activation") else [CUBLAS]


def route(candidate: Candidate, activation: str | None, out_dtype: torch.dtype) -> Route:
    fused = activation_named(activation) if candidate == CUBLASLT else None
    finish = epilogue_in_place(None if fused else activation)

    def run(
        a: Tensor, b: Tensor, bias: Any, residual: Any, out: Any, alpha: float, beta: float
    ) -> Tensor:
        if fused:
            is_gelu = fused.vendor == "gelu"
            result = torch_kernels.addmm_activation(bias, a, b, use_gelu=is_gelu, out=out)
        elif bias is not None:
            result = torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
        elif out_dtype is a.dtype:
            result = (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out=out)
            if alpha != 1:
                result *= alpha
        else:
            result = _converting_product(a, b, out, out_dtype)
        return finish(result, residual)

    return run


def linear_route(candidate: Candidate, activation: str | None, out_dtype: torch.dtype) -> Route:
    """This is `route` for an input of any rank and a weight of [N, K]."""
    flat, finish = route(candidate, activation, out_dtype), epilogue_in_place(activation)

    def fused(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *_: Any) -> Any:
        vector = bias.as_strided((len(weight),), (1,))
        result = flat(x.view(-1, x.shape[-1]), weight.T, vector, None, None, 1, 1)
        result = result.view(*x.shape[:-1], -1)
        return result if residual is None else result.add_(residual)

    def eager(x: Tensor, weight: Tensor, bias: Any, residual: Tensor | None, *_: Any) -> Tensor:
        if bias is not None and bias.dim() > 1:  # PyTorch broadcasts these only for some inputs
            return finish(functional.linear(x, weight).add_(bias), residual)
        return finish(functional.linear(x, weight, bias), residual)

    return fused if candidate == CUBLASLT else eager


def plain_linear(
    activation: str | None, x: Tensor, weight: Tensor, bias: Any, residual: Any, *_: Any
) -> Tensor:
    if bias is not None and bias.dim() > 1:
        return apply_epilogue(functional.linear(x, weight) + bias, activation, residual)
    return apply_epilogue(functional.linear(x, weight, bias), activation, residual)


def plain_addmm(
    a: Tensor, b: Tensor, bias: Tensor, _: None, out: Any, alpha: Any, beta: Any
) -> Tensor:
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)


def plain_product(
    dtype: torch.dtype, a: Tensor, b: Tensor, _: None, __: None, out: Any, *___: Any
) -> Any:
    product = torch.mm if a.dim() == 2 else torch.bmm
    if dtype is a.dtype:
        return product(a, b) if out is None else product(a, b, out=out)
    result = product(a.float(), b.float())
    if out is None:
        return result.to(dtype)
    return (out if out.numel() else out.resize_(result.shape)).copy_(result)


def _converting_product(a: Tensor, b: Tensor, out: Tensor | None, dtype: torch.dtype) -> Tensor:
    multiply: Any = torch.mm if a.dim() == 2 else torch.bmm
    if a.is_cuda and a.dtype is not torch.float32:
        direct = {"out": out} if out is not None and dtype is torch.float32 else {}
        product: Tensor = multiply(a, b, out_dtype=torch.float32, **direct)
    else:
        product = multiply(a.float(), b.float())
    return product.to(dtype) if out is None else out.copy_(product)
