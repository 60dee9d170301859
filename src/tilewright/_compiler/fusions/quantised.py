"""Folds gates and RMS norms into weight-only products with few rows, which saves their launches.

A norm needs two products: the one before it adds the residual and applies the norm's weight, and
the one after it divides by the RMS.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tilewright._compiler.adjoining import OP, join_adjoining
from tilewright._compiler.fusions.gates import Gate
from tilewright._compiler.fusions.match import Columns, lead_only_to, past_reshapes, readers
from tilewright._compiler.fusions.norms import Norm, find_norm
from tilewright._compiler.nodes import (
    RESHAPES,
    Builder,
    arguments_of,
    aten,
    erase_with_inputs,
    hoist,
    is_call,
    is_tensor,
    same_strides,
    value,
)
from tilewright._compiler.problems import has_few_rows, outlook_of, pays, task_for
from tilewright._compiler.undo import restore, snapshot
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import probe
from tilewright._torch.symbolic import same
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright.ops._framework.operators import operator_for
from tilewright.ops._mixed.functions import FUSED


class SharedNorm(NamedTuple):
    """A norm of `before + residual`, whose result only `after` reads."""

    before: Node
    norm: Norm
    after: Node


def fuse_quantised(graph: Graph) -> Iterator[Task[Any]]:
    """Join the products whose weights adjoin, fold into them, and yield what will be tuned."""
    if _products(graph):
        # A store that was tuned on the folded graph has no results for the forms on the way to it.
        saved = snapshot(graph)
        joined = list(join_adjoining(graph, may_miss=True))
        folded = _fold(graph)
        if folded:
            yield from folded
            return
        if joined or folded is None:
            restore(graph, saved)
    yield from join_adjoining(graph)


def _products(graph: Graph) -> list[Node]:
    calls = graph.find_nodes(op="call_function", target=operator_for(OP).default)
    return [c for c in calls if value(c).dim() == 2 and has_few_rows(c) and probe(value(c).device)]


def _fold(graph: Graph) -> list[Task[Any]] | None:
    """Fold all that can be. None says that the graph has changed, and should be put back."""
    products = _products(graph)
    gates = dict(_gates(graph, products))
    norms = [found for call in products if (found := _shared_norm(call, products))]
    prepares = {found.before: found for found in norms}
    finishes: dict[Node, dict[str, Any]] = {}
    calls = []
    for product in sorted({*gates, *prepares, *(found.after for found in norms)}):
        arguments, result = arguments_of(product) | finishes.get(product, {}), product
        if gate := gates.get(product):
            arguments |= {"is_gated": True, "activation": gate.activation}
            result = gate.result
        if shared := prepares.get(product):
            arguments |= _next_norm(shared)
            result = shared.norm.source
        call, outputs = _fused_call(product, arguments)
        if shared:
            finishes[shared.after] = {
                "a": outputs[1],
                "squares": outputs[2],
                "eps": shared.norm.eps,
            }
        result.replace_all_uses_with(Builder(product).reshaped(outputs[0], *value(result).shape))
        erase_with_inputs([result])
        calls.append(call)
    if not calls:
        return []
    try:
        tasks = [_task(call) for call in sorted(calls + _products(graph))]
    except ArgumentError:
        return None
    outlooks = [outlook_of(task, "") for task in tasks]
    is_served = Outlook.NOTHING not in outlooks and all(map(pays, tasks, outlooks))
    return tasks if is_served else None


def _gates(graph: Graph, products: list[Node]) -> Iterator[tuple[Node, Gate]]:
    def are_halves(leaves: list[Node]) -> bool:
        first, second = map(_columns, leaves)
        if not (first and second and first.product is second.product and first.product in products):
            return False
        half = value(first.product).shape[1] / 2
        return {first[1:], second[1:]} == {(0, half), (half, half)}

    for last in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        gate = Gate.ending_at(last, are_halves)
        columns = gate and _columns(gate.gate)
        if gate and columns and (columns.start == 0 or gate.activation is None):
            product, result = columns.product, gate.result
            if _can_stand_for(product, result) and lead_only_to([product], (result,)):
                yield product, gate


def _columns(leaf: Node) -> Columns | None:
    """Joined products have a copy after each slice."""
    return Columns.of(leaf.all_input_nodes[0] if is_call(leaf, aten.clone.default) else leaf)


def _shared_norm(after: Node, products: list[Node]) -> SharedNorm | None:
    x = after.all_input_nodes[0]
    normed = past_reshapes(x)
    # In fp16, a row that has the weight and is not yet normalised could overflow.
    if value(x).dtype is not torch.bfloat16 or {*readers(normed, *RESHAPES)} != {after}:
        return None
    norm = find_norm(normed)
    if norm is None or not is_call(total := norm.source, aten.add.Tensor) or total.kwargs:
        return None
    like_total = [t for t in total.args if is_tensor(t) and _is_like(t, total)]
    if len({*like_total}) != 2 or not same(value(norm.weight).shape, value(x).shape[1:]):
        return None
    before, residual = sorted(map(past_reshapes, total.all_input_nodes), reverse=True)
    if before not in products or {*readers(before, *RESHAPES)} != {total} or before is residual:
        return None
    fits = _is_like(before, x) and _can_stand_for(before, total)
    return SharedNorm(before, norm, after) if fits else None


def _next_norm(shared: SharedNorm) -> dict[str, Any]:
    """Give the arguments for the product ahead of a norm."""
    product, norm = shared.before, shared.norm
    residual = min(map(past_reshapes, norm.source.all_input_nodes))
    hoist([norm.weight], (product,))  # which is stored, so that nothing can be in its way
    rows = Builder(product).reshaped(residual, *value(product).shape)
    return {"residual": rows, "next_norm": norm.weight, "norm_adds_one": norm.adds_one}


def _fused_call(product: Node, arguments: dict[str, Any]) -> tuple[Node, list[Node]]:
    build = Builder(product)
    arguments.pop("traced_dtype")
    tensors = [arguments.pop(name) for name in ("a", "b", "scale")]
    call = build(operator_for(FUSED).default, *tensors, **arguments)
    return call, [build(operator.getitem, call, index) for index in range(len(value(call)))]


def _task(call: Node) -> Task[Any]:
    arguments = arguments_of(call)
    device = probe(value(arguments["a"]).device)
    assert device is not None
    op = OP if is_call(call, operator_for(OP).default) else FUSED
    return task_for(op, arguments, device)[0]


def _is_like(node: Any, other: Node) -> bool:
    return value(node).dtype is value(other).dtype and same(value(node).shape, value(other).shape)


def _can_stand_for(product: Node, result: Node) -> bool:
    """Whether a reshape of a product's output has the result's type and strides."""
    wanted = value(result)
    if wanted.dtype is not value(product).dtype or not all(type(n) is int for n in wanted.shape):
        return False
    return same_strides(torch.empty(wanted.shape, device="meta"), wanted)
