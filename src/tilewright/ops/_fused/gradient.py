"""The forward product also stores the gate's derivatives, so the backward pass only scales by them.

Under our backend, that scaling joins the product which makes the incoming gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops
from tilewright._core import settings
from tilewright.ops._fused.fusions import GATE_WITH_SLOPES
from tilewright.ops._gemm.vendor import apply_epilogue


def differentiable(activation: str | None, *values: Any) -> Any:
    apply: Any = _Gated.apply
    return apply(activation, *values[:3], *values[4:6])


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str | None, x: Tensor, *parameters: Any) -> Any:
        from tilewright.ops._fused.functions import _fused  # which imports this module

        inputs = (x, *parameters[:2], None, *parameters[2:])
        result, *slopes = _fused(*inputs, kind=GATE_WITH_SLOPES.name, activation=activation)
        ctx.activation, ctx.settings = activation, settings.overrides()
        ctx.save_for_backward(x, *parameters, *slopes)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_weight, up_weight, gate_bias, up_bias, *slopes = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if torch.is_grad_enabled():  # the stored slopes have no derivatives of their own
            gate = functional.linear(x, gate_weight, gate_bias)
            up = functional.linear(x, up_weight, up_bias)
            _, pull_back = torch.func.vjp(
                lambda gate, up: apply_epilogue(gate, ctx.activation) * up, gate, up
            )[:2]
            by_sums = pull_back(grad)
        else:
            by_sums = [grad * slope for slope in slopes]
        rows, by_gate, by_up = (t[None].flatten(0, -2) for t in (x, *by_sums))
        found: list[Tensor | None] = [None] * len(needs)
        with settings.overriding(**ctx.settings):
            if needs[1]:
                first = ops.mm(by_gate, gate_weight)
                found[1] = ops.linear(by_up, up_weight.T, residual=first).view(x.shape)
        with settings.overriding(**ctx.settings | {"row_axis": "k"}):
            for index, by_sum in enumerate((by_gate, by_up)):
                found[2 + index] = ops.mm(by_sum.T, rows) if needs[2 + index] else None
                found[4 + index] = by_sum.sum(0) if needs[4 + index] else None
        return tuple(found)
