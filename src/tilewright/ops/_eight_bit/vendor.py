"""Each of PyTorch's routes takes its options, and then the slots' values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch import kernels as torch_kernels
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._gemm.eight_bit import finished

SCALED_MM = Candidate("torch", "scaled_mm")
INT_MM = Candidate("torch", "int_mm")
WIDENED = Candidate("torch", "widened")


def native(problem: EightBit, device: Device) -> Candidate | None:
    """PyTorch's 8-bit call must really take the problem: a prediction is not tried first."""
    is_regular = problem.a.has_aligned_rows and problem.b.transposed.has_aligned_rows
    if device.interpreted or not is_regular or problem.k % 16 or problem.n % 16:
        return None
    if not torch_kernels.has("int_mm" if problem.is_int8 else "scaled_mm"):
        return None
    if problem.is_int8:
        return INT_MM if problem.m > 16 and device.capability >= 80 else None
    if device.capability < 89 or problem.a.dtype == problem.b.dtype == "fp8e5":
        return None
    assert problem.scale_a and problem.scale_b
    bias, scales = problem.bias, (problem.scale_a, problem.scale_b)
    if any(operand.misalignment_bytes for operand in problem.operands.values()):
        return None
    if bias and (bias.dtype != problem.out.dtype or bias.item_bytes != 2 or bias.strides[2] != 1):
        return None
    if all(scale.shape == (1, 1, 1) for scale in scales):
        return SCALED_MM
    by_row = not problem.by_block and problem.out.dtype == "bf16" and problem.b.dtype == "fp8e4nv"
    return SCALED_MM if by_row and device.capability < 120 else None


def scaled_mm(
    dtype: torch.dtype, fast: bool, a: Tensor, b: Tensor, bias: Any, *rest: Any
) -> Tensor:
    scale_a, scale_b = (scale.view(-1) for scale in rest[2:])
    if len(scale_a) > 1 or len(scale_b) > 1:
        scale_a = scale_a.expand(len(a)).contiguous().view(-1, 1)
        scale_b = scale_b.expand(b.shape[1]).contiguous().view(1, -1)
    bias = None if bias is None else bias.view(-1)
    product: Callable[..., Tensor] = torch_kernels.scaled_mm
    return product(a, b, scale_a, scale_b, bias, out_dtype=dtype, use_fast_accum=fast)


def int_mm(dtype: torch.dtype, a: Tensor, b: Tensor, bias: Any, *rest: Any) -> Tensor:
    return finished(torch_kernels.int_mm(a, b), dtype, bias, *rest[2:])
