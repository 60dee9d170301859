"""An activation is recognised by what it computes, however it was written or decomposed."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright._compiler.nodes import CONVERT, aten, is_call, sole_user, value
from tilewright._torch.machinery import without_modes
from tilewright.ops._gemm.activation import activations, early_activations
from tilewright.ops._gemm.vendor import apply_epilogue

# None has a threshold, so expressions in them that agree on a dense sample agree everywhere.
OPERATORS = (
    *(getattr(aten, name).Tensor for name in ("add", "sub", "mul", "div")),
    *(getattr(aten, n).default for n in ("neg", "exp", "erf", "tanh", "sigmoid", "reciprocal")),
    aten.pow.Tensor_Scalar,
    CONVERT,
)
MAX_NODES = 16
TOLERANCE = 2e-6  # of constants written to six digits; GELU's two forms differ by 5e-4


def find_activation(source: Node) -> tuple[str, Node] | None:
    """The result is its name and last node, if nothing else reads `source` or a step on the way."""
    if (user := sole_user(source)) and is_call(user, aten.relu.default):
        return "relu", user
    with without_modes():
        expected = _expected()
        values, unread = {source: samples()}, set(source.users)
        while unread and len(values) <= MAX_NODES:
            node = min(unread)
            if not is_call(node, *OPERATORS) or not values.keys() >= set(node.all_input_nodes):
                return None
            values[node], unread = evaluate(node, values), unread - {node}
            for name, wanted in expected.items() if not unread else ():
                if torch.allclose(values[node], wanted, rtol=TOLERANCE, atol=TOLERANCE):
                    return name, node
            unread |= node.users.keys()
    return None


def evaluate(node: Node, values: dict[Node, Tensor]) -> Any:
    if is_call(node, CONVERT):  # a narrower type would change the result, and a wider one not
        is_wide = value(node).is_floating_point() and value(node).element_size() > 1
        return values[node.all_input_nodes[0]] * (1 if is_wide else torch.nan)
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


@cache
def samples() -> Tensor:
    sizes = torch.logspace(-3, 4, 200, dtype=torch.float64, device="cpu")
    return torch.cat([-sizes, sizes])


@cache
def _expected() -> dict[str, Tensor]:
    smooth = (name for name in early_activations() if activations()[name].is_smooth)
    return {name: apply_epilogue(samples(), name) for name in smooth}
