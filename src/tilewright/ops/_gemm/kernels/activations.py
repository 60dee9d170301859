"""Each activation is defined here once, for the kernels, PyTorch, the model and the backend."""

import triton
import triton.language as tl

from tilewright.ops._gemm.activation import activation, slope_of

LOG2_E = tl.constexpr(1.4426950408889634)


@activation(lambda torch, x: x.relu(), lambda torch, x: x.relu_(), is_smooth=False, vendor="relu")
@triton.jit
def relu(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@activation(
    lambda torch, x: torch.nn.functional.gelu(x), lambda torch, x: torch.ops.aten.gelu_.default(x)
)
@triton.jit
def gelu(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    if tl.float32 == OUT_TYPE:
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        return _gelu_for_16_bits(x)


@activation(
    lambda torch, x: torch.nn.functional.gelu(x, approximate="tanh"),
    lambda torch, x: torch.ops.aten.gelu_.default(x, approximate="tanh"),
    vendor="gelu",
)
@triton.jit
def gelu_tanh(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 * sqrt(2 / pi).
    SLOPE: tl.constexpr = -1.5957691216057308 * LOG2_E
    return x / (1.0 + tl.exp2(x * (SLOPE + SLOPE * 0.044715 * (x * x))))


@activation(
    lambda torch, x: torch.nn.functional.silu(x), lambda torch, x: torch.nn.functional.silu(x, True)
)
@triton.jit
def silu(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    return x / (1.0 + tl.exp2(x * -LOG2_E))


@activation(lambda torch, x: x.relu(), lambda torch, x: x.relu_(), is_smooth=False, is_last=True)
@triton.jit
def add_relu(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    return relu(x, OUT_TYPE)


@slope_of("relu", lambda torch, grad, x: torch.ops.aten.threshold_backward(grad, x, 0))
@triton.jit
def relu_with_slope(x: tl.tensor) -> tl.tuple:
    return relu(x, None), tl.where(x <= 0.0, 0.0, 1.0)


@slope_of("gelu", lambda torch, grad, x: torch.ops.aten.gelu_backward(grad, x))
@triton.jit
def gelu_with_slope(x: tl.tensor) -> tl.tuple:
    share = 0.5 * (1.0 + tl.erf(x * 0.7071067811865476))
    density = 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2_E))
    return x * share, share + x * density


@slope_of(
    "gelu_tanh", lambda torch, grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
)
@triton.jit
def gelu_tanh_with_slope(x: tl.tensor) -> tl.tuple:
    SLOPE: tl.constexpr = 1.5957691216057308
    cubic = SLOPE * 0.044715 * (x * x)
    share = 1.0 / (1.0 + tl.exp2(x * -LOG2_E * (SLOPE + cubic)))
    return x * share, share + x * share * (1.0 - share) * (SLOPE + 3.0 * cubic)


@slope_of("silu", lambda torch, grad, x: torch.ops.aten.silu_backward(grad, x))
@triton.jit
def silu_with_slope(x: tl.tensor) -> tl.tuple:
    share = 1.0 / (1.0 + tl.exp2(x * -LOG2_E))
    return x * share, share + x * share * (1.0 - share)


@triton.jit
def _gelu_for_16_bits(x: tl.tensor) -> tl.tensor:
    """This gives the erf form of GELU in a third of erf's instructions.

    gelu(x) = relu(x) - |x| * Phi(-|x|), and log2(Phi(-t)) is nearly a parabola. The polynomial is
    a weighted minimax fit to it on [0, 6]. The result is within 1.3e-5 of exact, and
    within fp16's rounding of it (2.3e-4, relative) for x > -3.
    """
    t = tl.minimum(tl.abs(x), 6.0)
    log2_tail = -0.0480996364 + t * (0.0057242598 + t * -0.000303204924)
    log2_tail = -1.00010767 + t * (-1.1492906 + t * (-0.464063777 + t * log2_tail))
    return relu(x, None) - t * tl.exp2(log2_tail)
