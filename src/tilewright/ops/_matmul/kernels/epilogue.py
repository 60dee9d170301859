"""Scaling, bias, activation and residual, applied to the fp32 accumulator."""

import triton
import triton.language as tl

from tilewright.ops._matmul.kernels.arguments import Epilogue, Sizes
from tilewright.ops._matmul.kernels.tiles import load_addend

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def finish(
    acc: tl.tensor,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BIAS_ADDED: tl.constexpr = False,
) -> tl.tensor:
    """Returns the finished tile in the output's type."""
    OUT_TYPE: tl.constexpr = epilogue.out.ptr.dtype.element_ty
    if epilogue.alpha is not None:
        acc *= epilogue.alpha
    if epilogue.bias.ptr is not None and not BIAS_ADDED:
        bias = load_addend(epilogue.bias, sizes, batch, rows, cols)
        if epilogue.beta is not None:
            bias *= epilogue.beta
        acc += bias
    if epilogue.activation == "relu":
        acc = _relu(acc)
    elif epilogue.activation == "silu":
        acc = _gated(acc, acc * -LOG2_E)
    elif epilogue.activation == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi).
        SLOPE: tl.constexpr = -1.5957691216057308 * LOG2_E
        acc = _gated(acc, acc * (SLOPE + SLOPE * 0.044715 * (acc * acc)))
    elif epilogue.activation == "gelu":
        if tl.float32 == OUT_TYPE:
            acc = 0.5 * acc * (1.0 + tl.erf(acc * 0.7071067811865476))
        else:
            acc = _gelu_for_16_bits(acc)
    if epilogue.residual.ptr is not None:
        acc += load_addend(epilogue.residual, sizes, batch, rows, cols)
    if epilogue.activation == "add_relu":
        acc = _relu(acc)
    return acc.to(OUT_TYPE)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _gated(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp2(exponent))


@triton.jit
def _gelu_for_16_bits(x: tl.tensor) -> tl.tensor:
    """The erf form of GELU in a third of erf's instructions.

    gelu(x) = relu(x) - |x| * Phi(-|x|), and log2(Phi(-t)) is nearly a parabola. The polynomial is
    a weighted minimax fit to it on [0, 6]. The result is within 1.3e-5 of exact, and
    within fp16's rounding of it (2.3e-4, relative) for x > -3.
    """
    t = tl.minimum(tl.abs(x), 6.0)
    log2_tail = -0.0480996364 + t * (0.0057242598 + t * -0.000303204924)
    log2_tail = -1.00010767 + t * (-1.1492906 + t * (-0.464063777 + t * log2_tail))
    return _relu(x) - t * tl.exp2(log2_tail)
