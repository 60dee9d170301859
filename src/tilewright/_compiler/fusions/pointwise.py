"""A pointwise expression is recognised by its values, however it was written or decomposed."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tilewright._compiler.activations import OPERATORS, TOLERANCE, evaluate, samples
from tilewright._compiler.nodes import CONVERT, RESHAPES, aten, is_call, is_tensor, value
from tilewright._torch.machinery import without_modes
from tilewright._torch.symbolic import same

MAX_NODES = 64
ARITHMETIC = (*OPERATORS, aten.mul.Scalar, aten.add.Scalar)


def is_step(node: Node) -> bool:
    """Each of its elements is made of the same element of its inputs."""
    if is_call(node, *RESHAPES):
        return same(value(node).shape[-1:], value(node.args[0]).shape[-1:])
    # The samples are dense only near zero, so a ReLU's threshold may not have been moved.
    if is_call(node, aten.relu.default) and is_call(_origin(node.args[0]), *ARITHMETIC):
        return False
    return is_call(node, aten.relu.default, *ARITHMETIC) and all(
        is_tensor(given) and same(value(given).shape, value(node).shape)
        for given in node.all_input_nodes
    )


def _origin(node: Any) -> Any:
    while is_call(node, CONVERT, *RESHAPES):
        node = node.args[0]
    return node


class Expression:
    """It holds the steps that make `results`, and the `leaves` that they start from."""

    def __init__(self, results: Iterable[Node]) -> None:
        self.results = tuple(results)
        steps, leaves, queue = set[Node](), set[Node](), list(self.results)
        while queue and len(steps) <= MAX_NODES:
            if not is_step(node := queue.pop()):
                leaves.add(node)
            elif node not in steps:
                steps.add(node)
                queue += node.args[:1] if is_call(node, *RESHAPES) else node.all_input_nodes  # type: ignore[arg-type]
        self.steps, self.leaves = sorted(steps), [] if queue else sorted(leaves)

    def computes(self, leaves: Sequence[Node], form: Callable[..., Sequence[Tensor]]) -> bool:
        """`form` takes a tensor for each of `leaves`, and gives one for each result."""
        with without_modes():
            given = _independent_samples()[: len(leaves)]
            values = dict(zip(leaves, given, strict=True))
            for node in self.steps:
                is_reshape = is_call(node, *RESHAPES)
                values[node] = values[node.args[0]] if is_reshape else evaluate(node, values)  # type: ignore[index]
            return all(
                torch.allclose(values[node], wanted, rtol=TOLERANCE, atol=TOLERANCE)
                for node, wanted in zip(self.results, form(*given), strict=True)
            )


@cache
def _independent_samples() -> list[Tensor]:
    """The first is for the activation's input. The others only scale its result."""
    first, generator = samples(), torch.Generator().manual_seed(0)
    others = torch.randn(2, len(first), generator=generator, dtype=first.dtype, device="cpu")
    return [first, *others]
