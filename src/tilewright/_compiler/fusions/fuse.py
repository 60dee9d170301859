"""`fuse` puts fused products into a graph. Each races its unfused form when it first runs."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Graph, Node

from tilewright._compiler.fusions.gates import find_gate, find_gate_gradient
from tilewright._compiler.fusions.linears import find_linears
from tilewright._compiler.fusions.logits import find_logits
from tilewright._compiler.fusions.match import Linear, Match
from tilewright._compiler.fusions.norms import with_norm
from tilewright._compiler.nodes import (
    RESHAPES,
    Builder,
    aten,
    erase_with_inputs,
    is_call,
    is_tensor,
    value,
)
from tilewright._compiler.problems import pays, task_for
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import probe
from tilewright._torch.symbolic import same
from tilewright._torch.tensors import is_contiguous
from tilewright._tuner.choose import is_stored
from tilewright._tuner.task import Task
from tilewright.ops._fused.problem import BIASES, INPUTS, WEIGHTS
from tilewright.ops._fused.functions import OPERATOR

FINDERS: tuple[Callable[[Node], Match | None], ...] = (find_gate, find_gate_gradient, find_logits)


def fuse(graph: Graph) -> Iterator[Task[Any]]:
    """It yields what will be tuned."""
    for find in FINDERS:
        for node in graph.nodes:
            if node.users and (match := find(node)):
                yield from _first_that_pays(with_norm(match), match)
    for match in list(find_linears(graph.nodes)):
        yield from _first_that_pays(with_norm(match), match if match.linears[1:] else None)


def _first_that_pays(*matches: Match | None) -> list[Task[Any]]:
    return next(([task] for match in matches if match and (task := _replace(match))), [])


def _replace(match: Match) -> Task[Any] | None:
    """The result is None if the graph still computes those results as it did."""
    place, device = min(match.results), probe(value(match.results[0]).device)
    given = [node for linear in match.linears for node in (linear.x, linear.b, linear.bias)]
    inputs = [node for node in (*given, *match.arguments.values()) if isinstance(node, Node)]
    if device is None or not _hoist(inputs, place):
        return None
    build = Builder(place)
    arguments = _arguments(match, build)
    try:
        task, varying = task_for("_fused", arguments, device)
        if pays(task) and _is_usable(task, varying):
            tensors = [arguments.pop(name, None) for name in ("x", *INPUTS[1:])]
            call = build(OPERATOR, *tensors, **arguments, varying=varying)
            outputs = [build(operator.getitem, call, index) for index in range(len(match.results))]
            if all(map(_can_stand_for, outputs, match.results)):
                _put_in_place(outputs, match.results)
                return task.bucket(varying)
    except ArgumentError:
        pass
    build.take_back()
    return None


def _is_usable(task: Task[Any], varying: str) -> bool:
    """A frozen store that was tuned without a fusion keeps serving the graph without it."""
    is_frozen = settings.current().mode == "frozen"
    return not is_frozen or is_stored(task) or is_stored(task.bucket(varying))


def _arguments(match: Match, build: Builder) -> dict[str, Any]:
    arguments = {"x": match.linears[0].x, "kind": match.fusion.name} | match.arguments
    for name in arguments.keys() & {"x", "gate", "up"}:
        if value(arguments[name]).dim() != 2:
            arguments[name] = build.rows_of(arguments[name])
    for linear, weight, bias in zip(match.linears, WEIGHTS, BIASES, strict=False):
        arguments[weight] = _own_rows(build, build.transposed(linear.b), linear)
        arguments[bias] = linear.bias and _own_rows(build, linear.bias, linear)
    return arguments


def _own_rows(build: Builder, node: Node, linear: Linear) -> Node:
    is_whole = value(node).shape[0] == linear.width
    return node if is_whole else build(aten.slice.Tensor, node, 0, linear.start, linear.end)


def _hoist(nodes: list[Node], place: Node) -> bool:
    """This moves what they are made of ahead of `place`, unless that depends on it."""
    late = set[Node]()
    for node in (queue := list(nodes)):
        if node >= place and node not in late:
            late.add(node)
            queue += node.all_input_nodes
    if place in late or any(node.is_impure() for node in late):
        return False
    for node in sorted(late):
        place.prepend(node)
    return True


def _can_stand_for(output: Node, result: Node) -> bool:
    ours, theirs = value(output), value(result)
    is_alike = ours.dtype is theirs.dtype and same(ours.shape[-1:], theirs.shape[-1:])
    has_shape = theirs.dim() == 2 or _leading_shape(result) is not None
    return is_alike and has_shape and is_contiguous(theirs)


def _put_in_place(outputs: list[Node], results: tuple[Node, ...]) -> None:
    for output, result in zip(outputs, results, strict=True):
        if value(result).dim() != 2:
            shape = (*_leading_shape(result), value(output).shape[-1])
            output = Builder(result).reshaped(output, *shape)
        result.replace_all_uses_with(output)
    erase_with_inputs(results)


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
