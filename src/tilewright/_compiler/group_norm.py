"""A group norm on a channels-last tensor gets its statistics from those of each channel.

A group's few channels lie together in memory, but Inductor walks the group one channel after
another, and so uses a small part of each sector that it reads. Threads that each take one channel
read whole rows.
"""

import operator

import torch
from torch.fx import Graph, Node

from tilewright._compiler.nodes import (
    RESHAPES,
    Builder,
    arguments_of,
    aten,
    erase_with_inputs,
    is_call,
    is_pointwise,
    is_tensor,
    value,
)
from tilewright._gpu.probe import probe
from tilewright._torch.symbolic import hint, same
from tilewright._torch.tensors import is_surely_contiguous

# Below these, the launches that are added cost more than they save.
MIN_ELEMENTS = 2**22
MIN_PIXELS = 1024
MAX_STEPS = 16  # between a tensor in memory and the norm

CHANNELS, PIXELS = 2, 3  # axes of the view [batch, groups, a group's channels, pixels]


def reduce_by_channel(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        if _is_of_groups(node) and _is_large(value(node.args[0])) and _reads_channels_last(node):
            results = _from_channels(node)
            parts = list(node.users)
            for part in parts:
                part.replace_all_uses_with(results[part.args[1]])
            erase_with_inputs(parts)


def _is_of_groups(node: Node) -> bool:
    given, view = arguments_of(node), node.all_input_nodes[0]
    if not is_call(view, *RESHAPES) or not all(is_call(u, operator.getitem) for u in node.users):
        return False
    groups, images = value(view), value(view.args[0])
    return bool(
        probe(groups.device)
        and groups.dtype is torch.float32
        and groups.dim() == images.dim() == 4
        and same([groups.shape[0], groups.shape[1] * groups.shape[2]], images.shape[:2])
        and list(given["dim"] or ()) == [CHANNELS, PIXELS]
        and given["correction"] == 0
        and given["keepdim"]
    )


def _is_large(groups: torch.Tensor) -> bool:
    channels, pixels = (hint(groups.shape[axis]) for axis in (CHANNELS, PIXELS))
    return channels > 1 and pixels >= MIN_PIXELS and hint(groups.numel()) >= MIN_ELEMENTS


def _reads_channels_last(node: Node) -> bool:
    """Whether a tensor in that format reaches it by pointwise steps, which Inductor inlines."""
    images = node.all_input_nodes[0].all_input_nodes[0]
    steps = [images]
    for step in steps:
        if not is_tensor(step) or not same(value(step).shape, value(images).shape):
            continue
        if is_surely_contiguous(value(step), memory_format=torch.channels_last):
            return True
        if is_pointwise(step) and len(steps) < MAX_STEPS:
            steps += step.all_input_nodes
    return False


def _from_channels(node: Node) -> dict[object, Node]:
    """A group's variance is the mean of its channels' own, plus the variance of their means."""
    build = Builder(min(node.users))
    both = build(aten.var_mean.correction, node.args[0], [PIXELS], correction=0, keepdim=True)
    variances, means = (build(operator.getitem, both, place) for place in (0, 1))
    mean = build(aten.mean.dim, means, [CHANNELS], True)
    offsets = build(aten.sub.Tensor, means, mean)
    squares = build(aten.add.Tensor, variances, build(aten.mul.Tensor, offsets, offsets))
    return {0: build(aten.mean.dim, squares, [CHANNELS], True), 1: mean}
