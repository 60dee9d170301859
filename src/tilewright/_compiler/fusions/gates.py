"""These find a gate, `activation(x @ gate) * (x @ up)`, and its derivative in a backward pass."""

from collections.abc import Callable
from functools import cache
from itertools import permutations, product
from typing import Any, NamedTuple

from torch.fx import Node

from tilewright._compiler.formulas import Formula, formulas_of
from tilewright._compiler.fusions.match import Linear, Match, past_reshapes
from tilewright._compiler.fusions.pointwise import MAX_NODES, Expression, is_step
from tilewright._compiler.nodes import CONVERT, aten, is_call, sole_user, value
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import GATE, GATE_GRADIENT, GATE_WITH_SUMS
from tilewright.ops._fused.vendor import values_of
from tilewright.ops._gemm.activation import activations, early_activations


class Gate(NamedTuple):
    gate: Node
    up: Node
    activation: str | None
    result: Node

    @classmethod
    def ending_at(cls, last: Node, fit: Callable[[list[Node]], bool]) -> "Gate | None":
        """Read the gate whose multiplication is `last`, if its two inputs `fit`."""
        if not is_call(last, aten.mul.Tensor) or len((found := Expression([last])).leaves) != 2:
            return None
        if not fit(found.leaves):
            return None
        for (gate, up), name in product(permutations(found.leaves), (*early_activations(), None)):
            if found.computes((gate, up), _gate(name)):
                user = sole_user(last)
                is_rounded = value(last).dtype is not value(gate).dtype and is_call(user, CONVERT)
                return cls(gate, up, name, user if user and is_rounded else last)
        return None


def find_gate(last: Node) -> Match | None:
    """`last` is the multiplication by the gate."""
    found = Gate.ending_at(last, _are_linears_of_one_input)
    return found and _gate_match(found)


def _are_linears_of_one_input(leaves: list[Node]) -> bool:
    first, second = map(Linear.columns_of, leaves)
    return bool(first and second and first != second and first.input == second.input)


def find_gate_gradient(node: Node) -> Match | None:
    """`node` is the product that gives the gradient of a gate's result."""
    if (linear := Linear.of(node)) is None or len(ends := _ends_of_steps_from(node)) != 2:
        return None
    if len(leaves := Expression(ends).leaves) != 3 or node not in leaves:
        return None
    kept = [leaf for leaf in leaves if leaf is not node]
    names = [name for name in early_activations() if activations()[name].slope]
    for (gate, up), results, name in product(
        permutations(kept), permutations(ends), (*names, None)
    ):
        if Expression(results).computes((gate, up, node), _gate_gradient(name)):
            arguments: dict[str, Any] = {"gate": gate, "up": up, "activation": name}
            if joined := _joined(*results):
                arguments["gate_half"] = joined.all_input_nodes.index(results[0])
            return Match(GATE_GRADIENT, (linear,), (joined,) if joined else results, arguments)
    return None


@cache
def _gate(name: str | None) -> list[Formula] | None:
    return formulas_of(lambda gate, up: values_of(GATE, name, [gate, up], ()), 2)


@cache
def _gate_gradient(name: str | None) -> list[Formula] | None:
    return formulas_of(lambda gate, up, grad: values_of(GATE_GRADIENT, name, [grad], (gate, up)), 3)


def _gate_match(found: Gate) -> Match | None:
    """The sums are stored too if anything else reads them, as a backward pass does."""
    gate, up = Linear.columns_of(found.gate), Linear.columns_of(found.up)
    assert gate and up
    arguments: dict[str, Any] = {"activation": found.activation}
    if (match := Match(GATE, (gate, up), (found.result,), arguments)).is_closed:
        return match
    sums = tuple(dict.fromkeys((gate.product, up.product)))
    starts = [0, 0] if sums[1:] else [0, gate.width]
    is_whole = sum(value(node).shape[1] for node in sums) == 2 * gate.width
    if not is_whole or sorted((gate.start, up.start)) != starts:
        return None
    if len(sums) == 1:
        arguments["gate_half"] = int(gate.start > 0)
    return Match(GATE_WITH_SUMS, (gate, up), (found.result, *sums), arguments)


def _ends_of_steps_from(source: Node) -> list[Node]:
    """Something other than a step reads each of these."""
    reached, ends = [source], []
    for node in reached:
        steps = [user for user in node.users if is_step(user)]
        ends += [node] * (len(steps) < len(node.users))
        reached += [step for step in steps if step not in reached]
        if len(reached) > MAX_NODES:
            return []
    return [*dict.fromkeys(map(past_reshapes, ends))]


def _joined(first: Node, second: Node) -> Node | None:
    """The halves of one weight have their gradients side by side."""
    user = sole_user(first)
    if user is None or user is not sole_user(second) or not is_call(user, aten.cat.default):
        return None
    *rows, width = value(first).shape
    return user if same(value(user).shape, (*rows, 2 * width)) and len(user.args[0]) == 2 else None  # type: ignore[arg-type]
