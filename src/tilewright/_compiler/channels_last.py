"""Keeps the tensors around our convolutions channels-last, through the backward pass too.

Inductor lays a pointwise result out as its inputs are, so a region between two convolutions follows
them by itself. But what a forward pass saves would go back to the strides that were traced.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright._compiler.epilogue import unrelaid
from tilewright._compiler.nodes import (
    RESHAPES,
    VIEWS,
    Builder,
    aten,
    is_call,
    is_pointwise,
    is_reduction,
    is_tensor,
    same_strides,
    value,
)
from tilewright._torch.inductor import MATERIALISE, saved_outputs
from tilewright._torch.symbolic import same
from tilewright._torch.tensors import may_alias
from tilewright.ops._conv.tensors import LINES, empty, memory_format

TWIN = "tilewright_channels_last"  # marks a copy in that format
COPYING = (aten.permute.default, aten.clone.default)
MAX_STEPS = 32  # between a convolution and a tensor of its region
CONVOLUTIONS = ("tilewright.conv2d.default", "tilewright._convolution.default")
WEIGHT_GRADIENT = "tilewright._conv_weight_gradient.default"


def is_channels_last(node: Node) -> bool:
    fake = value(node)
    with fake.fake_mode:
        return same_strides(fake, empty(fake, fake.shape, channels_last=True))


def as_channels_last(build: Builder, node: Node) -> Node:
    """Give a tensor in that format. Inductor fuses a copy into whatever computes the tensor."""
    node = unrelaid(node)
    if is_channels_last(node):
        return node
    if (twin := _twin(node)) and build.follows(twin):
        return twin
    rank = value(node).dim()
    if rank == LINES:
        by_place = build(aten.permute.default, node, [0, 2, 1])
        dense = build(aten.clone.default, by_place, memory_format=torch.contiguous_format)
        copy = build(aten.permute.default, dense, [0, 2, 1])
    else:
        copy = build(aten.clone.default, node, memory_format=memory_format(rank, True))
    copy.meta[TWIN] = True
    return copy


def save_channels_last(graph: Graph) -> None:
    """Save a region's tensors channels-last. The backward pass is compiled for what it will get."""
    output: Any = graph.output_node()
    if not saved_outputs(graph) or any(map(_is_foreign, graph.nodes)):
        return
    results, inputs = list(output.args[0]), graph.find_nodes(op="placeholder")
    for index in saved_outputs(graph):
        node = results[index]
        if not _is_static_image(node) or is_channels_last(node):
            continue
        if not (_twin(node) or _follows_convolution(node)) or _reaches_as_strided(node):
            continue
        build = Builder(output, like=node)
        copy = as_channels_last(build, node)
        # A result may be rebuilt as a view of this one, and a backward pass may write over it.
        others = filter(is_tensor, [*inputs, *results[:index], *results[index + 1 :]])
        if any(may_alias(value(other), value(own)) for other in others for own in (node, copy)):
            build.take_back()
        else:
            results[index] = copy
    output.args = (tuple(results),)


def store_inputs_once(graph: Graph) -> None:
    """Have a computed input stored once for its readers, among them the sum for a bias's gradient.

    Inductor would store it for each call, and a reshaped one in the order of its own axes first.
    """
    calls = [node for node in graph.nodes if str(node.target) in (*CONVOLUTIONS, WEIGHT_GRADIENT)]
    for node in dict.fromkeys(given for call in calls for given in call.all_input_nodes):
        source = _original(node) if node.meta.get(TWIN) else node
        if not _is_static_image(node) or not is_channels_last(node) or not _is_computed(node):
            continue
        sums = [user for user in source.users if is_call(user, aten.sum.dim_IntList)]
        readers = {*node.users, *sums}
        if len(readers) > 1 or is_call(node, *RESHAPES):
            build, strides = Builder(min(readers), like=node), list(value(node).stride())
            stored = build(MATERIALISE, build(aten.clone.default, source), strides)
            for reader in readers:
                reader.replace_input_with(source if reader in sums else node, stored)


def _is_computed(node: Node) -> bool:
    while is_call(node, *VIEWS):
        node = node.all_input_nodes[0]
    return is_pointwise(node)


def _is_foreign(node: Node) -> bool:
    """The backward pass of someone else's kernel may have the traced strides built in."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return str(node.target).partition(".")[0] not in ("aten", "prims", "tilewright")


def _reaches_as_strided(node: Node) -> bool:
    """A backward pass may repeat such a view, which would then read other elements."""
    steps, seen = [node], {node}
    for step in steps:
        if "as_strided" in str(step.target):
            return True
        onward = [
            u for u in step.users if not is_reduction(u) and str(u.target) not in CONVOLUTIONS
        ]
        steps += [user for user in onward if user not in seen]
        seen.update(onward)
    return False


def _is_static_image(node: Any) -> bool:
    if not is_tensor(node) or node.op != "call_function" or not LINES <= value(node).dim() <= 5:
        return False
    return all(type(size) is int for size in value(node).shape)


def _twin(node: Node) -> Node | None:
    near = list(node.users)
    for _ in range(2):  # a copy of lines takes three nodes
        near += [user for step in near if is_call(step, *COPYING) for user in step.users]
    return next((copy for copy in near if copy.meta.get(TWIN) and _original(copy) is node), None)


def _original(copy: Node) -> Node:
    for _ in range(3 if value(copy).dim() == LINES else 1):
        copy = copy.all_input_nodes[0]
    return copy


def _follows_convolution(node: Node) -> bool:
    """Whether it comes of a convolution's result of its shape, place by place."""
    steps, shape = [node], value(node).shape
    for step in steps:
        if not is_tensor(step) or not same([value(step).numel()], [shape.numel()]):
            continue
        if str(step.target) in CONVOLUTIONS and same(value(step).shape, shape):
            return True
        if (is_pointwise(step) or is_call(step, *RESHAPES)) and len(steps) < MAX_STEPS:
            steps += step.all_input_nodes
    return False
