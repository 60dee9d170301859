"""The public functions."""

import torch
from torch import Tensor

from tilewright.ops._calls.custom_ops import define
from tilewright.ops._calls.dispatch import run
from tilewright.ops._eight_bit.call import Fp8Call, Int8Call

CALLS = {"scaled_mm": Fp8Call, "int8_mm": Int8Call}


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias` for fp8 `a` of [M, K] and `b` of [K, N].

    The scales are fp32. Each has one element, or `scale_a` one for each row and `scale_b` one for
    each column. Or both go by blocks: [M, ceil(K / 128)] and [ceil(K / 128), ceil(N / 128)].
    `fast_accum` leaves the whole sum in the tensor cores' reduced precision.
    """
    options = (out_dtype, fast_accum)
    return run(Fp8Call, "scaled_mm", options, a, b, bias, None, None, scale_a, scale_b)


def int8_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias` for int8 `a` of [M, K] and `b` of [K, N].

    Each scale has one element, or `scale_a` one for each row and `scale_b` one for each column.
    By default the result is exact int32 if there are no scales, and bf16 if there are.
    """
    return run(Int8Call, "int8_mm", (out_dtype,), a, b, bias, None, None, scale_a, scale_b)


define(
    Fp8Call,
    "scaled_mm",
    scaled_mm,
    "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, *, Tensor? bias=None, "
    "ScalarType? out_dtype=None, bool fast_accum=False",
)
define(
    Int8Call,
    "int8_mm",
    int8_mm,
    "Tensor a, Tensor b, Tensor? scale_a=None, Tensor? scale_b=None, *, Tensor? bias=None, "
    "ScalarType? out_dtype=None",
)
