"""`fuse` puts fused products into a graph. Each races its unfused form when it first runs."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Graph, Node

from tilewright._compiler.fusions.gates import find_gate, find_gate_gradient
from tilewright._compiler.fusions.linears import find_linears
from tilewright._compiler.fusions.logits import find_logits
from tilewright._compiler.fusions.match import Linear, Match, readers
from tilewright._compiler.fusions.norms import with_norm
from tilewright._compiler.fusions.rotary import find_rotary
from tilewright._compiler.fusions.strides import can_stand_for, needs_copy, stand_in
from tilewright._compiler.nodes import (
    RESHAPES,
    Builder,
    aten,
    erase_with_inputs,
    hoist,
    is_call,
    is_tensor,
    value,
)
from tilewright._compiler.problems import outlook_of, pays, task_for
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import probe
from tilewright._torch.inductor import MATERIALISE
from tilewright._torch.symbolic import same
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright.ops._framework.operators import operator_for
from tilewright.ops._fused.functions import OP
from tilewright.ops._fused.problem import BIASES, INPUTS, WEIGHTS

BATCH = "tilewright_batch"  # marks a table that has been repeated for so many sequences
FINDERS: tuple[Callable[[Node], Match | None], ...] = (find_gate, find_gate_gradient, find_logits)


def fuse(graph: Graph) -> Iterator[Task[Any]]:
    """It yields what will be tuned."""
    for find in FINDERS:
        for node in reversed(list(graph.nodes)):  # so that an expression is met at its end
            if node.users and (match := find(node)):
                yield from _first_that_pays(with_norm(match), match)
    for match in find_rotary(graph):
        yield from _first_that_pays(match)
    for match in list(find_linears(graph.nodes)):
        yield from _first_that_pays(with_norm(match), match if match.linears[1:] else None)


def _first_that_pays(*matches: Match | None) -> list[Task[Any]]:
    return next(([task] for match in matches if match and (task := _replace(match))), [])


def _replace(match: Match) -> Task[Any] | None:
    """The result is None if the graph still computes those results as it did."""
    device = probe(value(match.results[0]).device)
    given = [node for linear in match.linears for node in (linear.x, linear.b, linear.bias)]
    given += [size for views in match.views.values() for size in views[0].all_input_nodes[1:]]
    inputs = [node for node in (*given, *match.arguments.values()) if isinstance(node, Node)]
    if device is None or not hoist(inputs, match.results):
        return None
    build = Builder(min(match.results))
    arguments = _arguments(match, build)
    try:
        task, varying = task_for(OP, arguments, device)
        outlook = outlook_of(task, varying)
        if outlook is not Outlook.NOTHING and pays(task, outlook):
            tensors = [arguments.pop(name, None) for name in ("x", *INPUTS[1:])]
            call = build(operator_for(OP).default, *tensors, **arguments, varying=varying)
            outputs = [build(operator.getitem, call, index) for index in range(len(match.results))]
            if _put_in_place(outputs, match):
                return task.bucket(varying)
    except ArgumentError:
        pass
    build.take_back()
    return None


def _arguments(match: Match, build: Builder) -> dict[str, Any]:
    arguments: dict[str, Any] = {"x": match.linears[0].x, "kind": match.fusion.name}
    arguments |= match.arguments
    for name in arguments.keys() & {"x", "gate", "up"}:
        if value(arguments[name]).dim() != 2:
            arguments[name] = build.rows_of(arguments[name])
    for name in arguments.keys() & {"cos", "sin"}:
        arguments[name] = _row_for_each_token(
            build, arguments[name], match.views[match.results[0]][0]
        )
    for linear, weight, bias in zip(match.linears, WEIGHTS, BIASES, strict=False):
        arguments[weight] = _own_rows(build, build.transposed(linear.b), linear)
        arguments[bias] = linear.bias and _own_rows(build, linear.bias, linear)
    return arguments


def _row_for_each_token(build: Builder, table: Node, heads: Any) -> Node:
    """The sequences of a batch may share a table. All layers then share one copy of it."""
    batch = heads.args[1][0]
    for rows in readers(table, aten.expand.default, *RESHAPES):
        if rows.meta.get(BATCH) == batch:
            return rows
    rows = build.rows_of(
        build(aten.expand.default, table, [batch] + [-1] * (value(table).dim() - 1))
    )
    rows = build(MATERIALISE, rows, [value(rows).shape[1], 1])
    rows.meta[BATCH] = batch
    return rows


def _own_rows(build: Builder, node: Node, linear: Linear) -> Node:
    is_whole, end = value(node).shape[0] == linear.width, linear.start + linear.width
    return node if is_whole else build(aten.slice.Tensor, node, 0, linear.start, end)


def _put_in_place(outputs: list[Node], match: Match) -> bool:
    """Give each output the axes of its result. To copy the first would cost what fusing saves."""
    builders, shaped = [Builder(result) for result in match.results], []
    for build, output, result in zip(builders, outputs, match.results, strict=True):
        for view in match.views.get(result, ()):
            output = build(view.target, output, view.args[1])  # type: ignore[arg-type]
        if value(output).dim() != value(result).dim() and (shape := _leading_shape(result)):
            output = build.reshaped(output, *shape, value(output).shape[-1])
        shaped.append(output)
    if not all(map(can_stand_for, shaped, match.results)) or needs_copy(
        shaped[0], match.results[0]
    ):
        for build in builders:
            build.take_back()
        return False
    for output, result in zip(shaped, match.results, strict=True):
        stand_in(output, result)
    erase_with_inputs(match.results)
    return True


def _leading_shape(node: Node) -> Any:
    """The reshape after the product has named these sizes, which may be symbolic."""
    wanted = value(node).shape[:-1]
    for source in (queue := [node]):
        if is_tensor(source) and not same(value(source).shape[:-1], wanted):
            continue
        if is_call(source, *RESHAPES):
            return source.args[1][:-1]  # type: ignore[index]
        queue += [given for given in source.all_input_nodes if given not in queue]
    return None
