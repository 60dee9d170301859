"""Reads an RMS norm's weight. Gluon kernels call this too."""

import triton
import triton.language as tl


@triton.jit
def norm_factor(weight: tl.tensor, ADDS_ONE: tl.constexpr) -> tl.tensor:
    factor = weight.to(tl.float32)
    if ADDS_ONE:
        factor += 1.0
    return factor
