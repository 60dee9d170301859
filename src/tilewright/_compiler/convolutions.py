"""A convolution, its batch norm and its epilogue become one channels-last call of ours."""

import torch
from torch.fx import Node

from tilewright._compiler.epilogue import Epilogue, unrelaid
from tilewright._compiler.nodes import Builder, aten, value
from tilewright._compiler.products import Arguments, Statement
from tilewright._torch.symbolic import hint
from tilewright._torch.tensors import is_surely_contiguous

CHANNEL = -3


def convolution(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    x, weight, result = given["input"], given["weight"], value(epilogue.last)
    if value(x).dim() != 4 or result.dim() != 4 or given["transposed"]:
        return None
    if any(step.axis != CHANNEL for step in epilogue.steps):
        return None
    scale, bias = _scale_and_bias(build, epilogue, given["bias"])
    if scale is not None:
        # The weights may change between calls, so they are scaled in each. That is free if they
        # are being copied anyway, and otherwise pays if they are smaller than the result.
        if _is_channels_last(weight) and hint(value(weight).numel()) > hint(result.numel()):
            return None
        scaled = build(aten.mul.Tensor, weight, build.reshaped(scale, -1, 1, 1, 1))
        weight = build.converted(scaled, value(x).dtype)
    return "conv2d", {
        "x": _channels_last(build, x),
        "weight": _channels_last(build, weight),
        "bias": bias and build.converted(bias, value(x).dtype),
        **{name: given[name] for name in ("stride", "padding", "dilation", "groups")},
        "activation": epilogue.activation,
        "residual": epilogue.residual and _channels_last(build, epilogue.residual),
    }


def _scale_and_bias(
    build: Builder, epilogue: Epilogue, bias: Node | None
) -> tuple[Node | None, Node | None]:
    """The steps come to one product and one sum for each channel."""
    scale = None
    for step in epilogue.steps:
        operand = build.converted(build.reshaped(step.operand, -1), torch.float32)
        if step.operation == "mul":
            scale = build(aten.mul.Tensor, scale, operand) if scale else operand
            bias = bias and build(aten.mul.Tensor, bias, operand)
            continue
        addend = build(aten.neg.default, operand) if step.operation == "sub" else operand
        bias = build(aten.add.Tensor, bias, addend) if bias else addend
    return scale, bias


def _is_channels_last(node: Node) -> bool:
    return is_surely_contiguous(value(node), memory_format=torch.channels_last)


def _channels_last(build: Builder, node: Node) -> Node:
    """Inductor fuses the copy into whatever computes the tensor."""
    node = unrelaid(node)
    if _is_channels_last(node):
        return node
    return build(aten.clone.default, node, memory_format=torch.channels_last)
