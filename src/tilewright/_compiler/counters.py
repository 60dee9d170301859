"""Counters that a graph steps are stepped by one launch, where Inductor takes one for each.

Every batch norm has such a counter in training: a ResNet-50 has 53.
"""

import operator
from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from tilewright._compiler.nodes import Builder, aten, is_call, value
from tilewright._gpu.probe import probe
from tilewright._torch.kernels import ADD_TO_EACH


def step_counters_together(graph: Graph) -> None:
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if _steps_a_counter(node):
            groups[value(node).device, value(node).dtype, node.args[1]].append(node)
    for (_, _, step), sums in groups.items():
        if len(sums) < 2:
            continue
        build = Builder(sums[0])
        stepped = build(ADD_TO_EACH, [node.args[0] for node in sums], step)
        results = [build(operator.getitem, stepped, place) for place in range(len(sums))]
        for node, result in zip(sums, results, strict=True):
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def _steps_a_counter(node: Node) -> bool:
    """Whether it adds a constant to an input that is one integer, and the sum is stored there."""
    if not is_call(node, aten.add.Tensor) or node.kwargs or len(node.args) != 2:
        return False
    counter, step = node.args
    if not isinstance(counter, Node) or counter.op != "placeholder" or type(step) is not int:
        return False
    is_stored = any(
        is_call(user, aten.copy_.default) and user.args == (counter, node) for user in node.users
    )
    is_one_integer = value(node).dim() == 0 and not value(node).is_floating_point()
    keeps_type = value(node).dtype is value(counter).dtype
    return is_stored and is_one_integer and keeps_type and probe(value(node).device) is not None
