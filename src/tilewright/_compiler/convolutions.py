"""A convolution with its batch norm and epilogue, or a gradient of one, becomes a call of ours.

Each call is channels-last. `channels_last.py` keeps what lies between them so.
"""

import operator

import torch
from torch.fx import Graph, Node

from tilewright._compiler.channels_last import as_channels_last, is_channels_last
from tilewright._compiler.epilogue import Epilogue
from tilewright._compiler.nodes import Builder, arguments_of, aten, is_call, value
from tilewright._compiler.products import Arguments, Statement
from tilewright._torch.symbolic import hint
from tilewright.ops._conv.functions import CONVOLUTION, WEIGHT_GRADIENT
from tilewright.ops._conv.vendor import Knobs

BACKWARD = aten.convolution_backward.default
INPUT, WEIGHT = 0, 1  # its first results. The last is the bias's


def convolution(build: Builder, epilogue: Epilogue, given: Arguments) -> Statement:
    x, weight, result = given["input"], given["weight"], value(epilogue.last)
    rank, knobs = value(weight).dim(), _knobs(given)
    if not value(x).dim() == result.dim() == rank or knobs is None:
        return None
    if any(step.axis != 1 - rank for step in epilogue.steps):
        return None
    is_transposed = knobs.output_padding is not None
    if is_transposed and epilogue.residual and max(knobs.stride) > 1:
        return None  # which would rule the Hopper kernel out
    scale, bias = _scale_and_bias(build, epilogue, given["bias"])
    if scale is not None:
        # The weights may change between calls, so they are scaled in each. That is free if they
        # are being copied anyway, and otherwise pays if they are smaller than the result.
        is_costly = is_channels_last(weight) and hint(value(weight).numel()) > hint(result.numel())
        if is_costly or (is_transposed and knobs.groups > 1):
            return None
        along_filters = build.reshaped(scale, -1, *[1] * (rank - 1 - is_transposed))
        weight = build.converted(build(aten.mul.Tensor, weight, along_filters), value(x).dtype)
    arguments = {
        "x": as_channels_last(build, x),
        "weight": as_channels_last(build, weight),
        "bias": bias and build.converted(bias, value(x).dtype),
        **knobs._asdict(),
        "activation": epilogue.activation,
        "residual": epilogue.residual and as_channels_last(build, epilogue.residual),
    }
    # These forms count as a miss if a pinned mode has no result. The others then stay Inductor's.
    is_usual = (
        rank == 4 and not is_transposed and (knobs.groups == 1 or value(weight).shape[1] == 1)
    )
    return ("conv2d", arguments) if is_usual else (CONVOLUTION, arguments | {"channels_last": True})


def is_gradient(node: Node) -> bool:
    """Whether it picks the input's or the weights' gradient from a convolution's backward pass."""
    is_picked = is_call(node, operator.getitem) and is_call(node.args[0], BACKWARD)
    return is_picked and node.args[1] in (INPUT, WEIGHT)


def gradient(build: Builder, epilogue: Epilogue, picked: Node) -> Statement:
    given = arguments_of(picked.all_input_nodes[0])
    grad, x, weight, knobs = given["grad_output"], given["input"], given["weight"], _knobs(given)
    taps = list(value(weight).shape[2:])
    if knobs is None or knobs.overhangs or not all(type(count) is int for count in taps):
        return None
    if picked.args[1] == INPUT:
        back = knobs.for_input_gradient(value(x).shape[2:], taps)
        forward = {"input": grad, "weight": weight, "bias": None, **back._asdict()}
        return convolution(build, epilogue, forward | {"transposed": not given["transposed"]})
    if not epilogue.is_bare:
        return None
    read, made = (grad, x) if given["transposed"] else (x, grad)
    return WEIGHT_GRADIENT, {
        "x": as_channels_last(build, read),
        "grad": as_channels_last(build, made),
        "kernel_size": taps,
        **knobs._asdict(),
        "channels_last": is_channels_last(epilogue.last),
    }


def narrow_backward_passes(graph: Graph) -> None:
    """Have PyTorch compute only those gradients that no call of ours has taken over."""
    for node in graph.find_nodes(op="call_function", target=BACKWARD):
        if not all(is_call(user, operator.getitem) for user in node.users):
            continue
        wanted = [any(user.args[1] == part for user in node.users) for part in range(3)]
        if wanted == [False, False, True]:
            grad = node.all_input_nodes[0]
            for picked in list(node.users):
                axes = [0, *range(2, value(grad).dim())]
                picked.replace_all_uses_with(Builder(picked)(aten.sum.dim_IntList, grad, axes))
        elif wanted != list(arguments_of(node)["output_mask"]):
            node.update_arg(len(node.args) - 1, wanted)
            pairs = zip(value(node), wanted, strict=True)
            node.meta["val"] = tuple(result if is_wanted else None for result, is_wanted in pairs)


def _knobs(given: Arguments) -> Knobs | None:
    """Read a node's options, unless one is symbolic. One number may stand for every axis."""
    dimensions, names = value(given["weight"]).dim() - 2, ["stride", "padding", "dilation"]
    sides = [tuple(given[name]) for name in names + ["output_padding"] * given["transposed"]]
    if not all(type(n) is int for each in sides for n in each) or type(given["groups"]) is not int:
        return None
    stride, padding, dilation, *extra = (each * (dimensions // len(each)) for each in sides)
    return Knobs(stride, padding, dilation, given["groups"], extra[0] if extra else None)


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
