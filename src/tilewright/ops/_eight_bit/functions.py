"""These are the public 8-bit products."""

import torch
from torch import Tensor

from tilewright.ops._eight_bit.call import Fp8Call, Int8Call
from tilewright.ops._framework.dispatch import define, run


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
    """This computes `(a * scale_a) @ (b * scale_b) + bias` for fp8 `a` of [..., K], `b` of [K, N].

    Each scale has one element, or `scale_a` one for each row and `scale_b` one for each column.
    Or both go by blocks: [..., ceil(K / 128)] and [ceil(K / 128), ceil(N / 128)].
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
    """This computes `(a @ b) * scale_a * scale_b + bias` for int8 `a` of [..., K], `b` of [K, N].

    Each scale has one element, or `scale_a` one for each row and `scale_b` one for each column.
    By default the result is exact int32 if there are no scales, and bf16 if there are.
    """
    return run(Int8Call, "int8_mm", (out_dtype,), a, b, bias, None, None, scale_a, scale_b)


define(Fp8Call, scaled_mm)
define(Int8Call, int8_mm)
