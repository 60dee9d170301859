"""`gated_linear` is public. The backend reaches the other fusions through `_fused`'s operator."""

from typing import Any

from torch import Tensor

from tilewright.ops._framework.dispatch import define, run
from tilewright.ops._fused.call import FusedCall, GatedLinearCall
from tilewright.ops._fused.fusions import Options
from tilewright.ops._fused.plan import EPS
from tilewright.ops._fused.problem import INPUTS

_NO_OTHERS = (None,) * (EPS - INPUTS.index("bias2"))


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
) -> Tensor:
    """This gives `activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)`.

    `x` is [..., K]. The weights are [N, K], and may be views of one tensor. `activation` is "silu"
    (SwiGLU), "gelu" or "gelu_tanh" (GEGLU), "relu" (ReGLU) or None (a bilinear layer).
    """
    tensors = (x, gate_weight, up_weight, None, gate_bias, up_bias, *_NO_OTHERS)
    return run(GatedLinearCall, "gated_linear", (activation,), *tensors, 0.0)


def _fused(*inputs: Tensor | None, kind: str, eps: float = 0.0, **options: Any) -> list[Any]:
    """`inputs` are those of `problem.py`, as far as they are given. The weights are [N, K]."""
    rest = (None,) * (EPS - len(inputs))
    results = run(FusedCall, "_fused", (kind, *Options(**options)), *inputs, *rest, eps)
    return list(results) if isinstance(results, tuple) else [results]


define(GatedLinearCall, gated_linear)
define(FusedCall, _fused)
OP = _fused.__name__
