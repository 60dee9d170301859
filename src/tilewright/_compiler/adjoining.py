"""Calls of `mixed_mm` that share an input, and whose weights adjoin, become one call."""

import operator
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright._compiler.nodes import (
    CONVERT,
    VIEWS,
    Builder,
    arguments_of,
    aten,
    erase_with_inputs,
    hoist,
    is_call,
    value,
)
from tilewright._compiler.problems import outlook_of, task_for
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import probe
from tilewright._torch.symbolic import same
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright.ops._framework.operators import operator_for

OP = "mixed_mm"
BY_COLUMN = ("b", "scale", "zero")
# Each layer repeats these for itself. The gather is that of an activation order.
REPEATED = (*VIEWS, CONVERT, aten.index.Tensor, aten.index_select.default)


def join_adjoining(graph: Graph, may_miss: bool = False) -> Iterator[Task[Any]]:
    """Join them, and yield what will be tuned."""
    groups: dict[Hashable, list[tuple[int, Node]]] = {}
    for node in graph.find_nodes(op="call_function", target=operator_for(OP).default):
        if found := _whole_and_start(node):
            groups.setdefault(found[0], []).append((found[1], node))
    for group in groups.values():
        starts, calls = zip(*sorted(group, key=operator.itemgetter(0)), strict=True)
        edges = [0, *accumulate(value(call).shape[-1] for call in calls)]
        width = value(calls[0].args[1].args[0]).shape[1]
        if calls[1:] and edges == [*starts, width] and (task := _replace(calls, edges, may_miss)):
            yield task


def _whole_and_start(call: Node) -> tuple[Hashable, int] | None:
    """The first is equal for calls that differ only in their columns, and the bias for those."""
    arguments, width, starts = arguments_of(call), value(call).shape[-1], set[Any]()
    for name in BY_COLUMN:
        if (part := arguments[name]) is not None:
            if not is_call(part, aten.slice.Tensor) or not same(value(part).shape[1:], [width]):
                return None
            cut = arguments_of(part)
            starts.add((cut["start"] or 0) if (cut["dim"] % 2, cut["step"]) == (1, 1) else None)
            arguments[name] = cut["self"]
    arguments["bias"] = arguments["bias"] and value(arguments["bias"]).dtype
    start, *others = starts
    is_known = isinstance(start, int) and isinstance(width, int) and not others
    return (_meaning(list(arguments.values())), start) if is_known else None


def _meaning(given: Any) -> Hashable:
    if is_call(given, *REPEATED):
        return given.target, _meaning(given.args), _meaning(list(given.kwargs.items()))
    return tuple(map(_meaning, given)) if isinstance(given, list | tuple) else given


def _replace(calls: tuple[Node, ...], edges: list[int], may_miss: bool) -> Task[Any] | None:
    """The result is None if the graph is as it was."""
    arguments, device = arguments_of(min(calls)), probe(value(calls[0]).device)
    biases = [arguments_of(call)["bias"] for call in calls]
    if device is None or not hoist([bias for bias in biases if bias], calls):
        return None
    build = Builder(min(calls))
    arguments |= {name: arguments[name].args[0] for name in BY_COLUMN if arguments[name]}
    if biases[0]:
        arguments["bias"] = build(aten.cat.default, [build.reshaped(bias, -1) for bias in biases])
    try:
        task, varying = task_for(OP, arguments, device)
    except ArgumentError:
        task = None
    if task is None or (not may_miss and outlook_of(task, varying) is Outlook.NOTHING):
        build.take_back()
        return None
    tensors = [arguments.pop(name) for name in ("a", "b", "scale")]
    whole = build(operator_for(OP).default, *tensors, **arguments)
    for call, start, end in zip(calls, edges, edges[1:], strict=False):
        # Inductor copies nothing for this unless a reader needs those strides.
        columns = build(aten.slice.Tensor, whole, -1, start, end)
        part = build(aten.clone.default, columns, memory_format=torch.contiguous_format)
        call.replace_all_uses_with(part)
    erase_with_inputs(calls)
    return task.bucket(varying)
