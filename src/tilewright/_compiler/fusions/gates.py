"""These find a gate, `activation(x @ gate) * (x @ up)`, and its derivative in a backward pass."""

from functools import cache
from itertools import permutations, product
from typing import Any

from torch.fx import Node

from tilewright._compiler.formulas import Formula, formulas_of
from tilewright._compiler.fusions.match import Linear, Match, past_reshapes
from tilewright._compiler.fusions.pointwise import MAX_NODES, Expression, is_step
from tilewright._compiler.nodes import CONVERT, aten, is_call, sole_user, value
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import GATE, GATE_GRADIENT, GATE_WITH_SUMS
from tilewright.ops._fused.vendor import values_of
from tilewright.ops._gemm.activation import activations, early_activations


def find_gate(last: Node) -> Match | None:
    """`last` is the multiplication by the gate."""
    if not is_call(last, aten.mul.Tensor) or len((found := Expression([last])).leaves) != 2:
        return None
    linears = {leaf: linear for leaf in found.leaves if (linear := Linear.columns_of(leaf))}
    if len({*linears.values()}) != 2 or len({linear.input for linear in linears.values()}) != 1:
        return None
    for leaves, name in product(permutations(linears), (*early_activations(), None)):
        if found.computes(leaves, _gate(name)):
            gate, up = linears[leaves[0]], linears[leaves[1]]
            dtype = value(gate.product).dtype
            if value(last).dtype is not dtype and is_call(user := sole_user(last), CONVERT):
                found = Expression([user])  # type: ignore[list-item]
            return _gate_match(found, gate, up, name)
    return None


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


def _gate_match(found: Expression, gate: Linear, up: Linear, name: str | None) -> Match | None:
    """The sums are stored too if anything else reads them, as a backward pass does."""
    arguments: dict[str, Any] = {"activation": name}
    if (match := Match(GATE, (gate, up), found.results, arguments)).is_closed:
        return match
    sums = tuple(dict.fromkeys((gate.product, up.product)))
    starts = [0, 0] if sums[1:] else [0, gate.width]
    is_whole = sum(value(node).shape[1] for node in sums) == 2 * gate.width
    if not is_whole or sorted((gate.start, up.start)) != starts:
        return None
    if len(sums) == 1:
        arguments["gate_half"] = int(gate.start > 0)
    return Match(GATE_WITH_SUMS, (gate, up), (*found.results, *sums), arguments)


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
