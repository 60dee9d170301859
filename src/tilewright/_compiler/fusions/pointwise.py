"""Gathers the pointwise steps that lead to some results, and compares them with a known form."""

from collections.abc import Iterable, Sequence

from torch.fx import Node

from tilewright._compiler import formulas
from tilewright._compiler.formulas import OPERATORS, Formula, NotUnderstoodError
from tilewright._compiler.nodes import RESHAPES, is_call, is_tensor, value
from tilewright._torch.symbolic import same

MAX_NODES = 64


def is_step(node: Node) -> bool:
    """Whether each of its elements is made of the same element of its inputs."""
    if is_call(node, *RESHAPES):
        return same(value(node).shape[-1:], value(node.args[0]).shape[-1:])
    return is_call(node, *OPERATORS) and all(
        is_tensor(given) and same(value(given).shape, value(node).shape)
        for given in node.all_input_nodes
    )


class Expression:
    """The steps that make `results`, and the `leaves` that they start from."""

    def __init__(self, results: Iterable[Node]) -> None:
        self.results = tuple(results)
        steps, leaves, queue = set[Node](), set[Node](), list(self.results)
        while queue and len(steps) <= MAX_NODES:
            if not is_step(node := queue.pop()):
                leaves.add(node)
            elif node not in steps:
                steps.add(node)
                queue += node.all_input_nodes[: 1 if is_call(node, *RESHAPES) else None]
        self.steps, self.leaves = sorted(steps), [] if queue else sorted(leaves)

    def computes(self, leaves: Sequence[Node], wanted: Sequence[Formula] | None) -> bool:
        """Whether the results are the `wanted` functions of the leaves, in this order."""
        if wanted is None or not all(value(leaf).is_floating_point() for leaf in leaves):
            return False
        known = dict(zip(leaves, formulas.inputs(len(leaves)), strict=True))
        try:
            for node in self.steps:
                known[node] = formulas.formula_of(node, known)
        except NotUnderstoodError:
            return False
        return all(map(formulas.are_equal, map(known.__getitem__, self.results), wanted))
