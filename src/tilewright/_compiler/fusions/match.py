"""A `Match` is a piece of a graph that one fused product can stand for."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from tilewright._compiler.nodes import CONVERT, RESHAPES, aten, is_call, value
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import Fusion


@dataclass(frozen=True)
class Linear:
    """It is some columns of `product`, which is `x @ b + bias`."""

    product: Node
    x: Node
    b: Node
    bias: Node | None
    start: int
    end: int

    @classmethod
    def of(cls, node: Node) -> "Linear | None":
        if not is_call(node, aten.mm.default, aten.addmm.default) or node.kwargs:
            return None
        arguments: Any = (None, *node.args)
        bias, x, b = arguments[-3:]
        k, n = value(b).shape
        is_fixed = isinstance(k, int) and isinstance(n, int) and k > 1
        if not is_fixed or (bias and not same(value(bias).shape, [n])):
            return None
        return cls(node, x, b, bias, 0, n)

    @property
    def width(self) -> int:
        return self.end - self.start

    @property
    def input(self) -> Hashable:
        """It is equal for products of one input, which each may have reshaped or autocast."""
        source = past_reshapes(self.x)
        if is_call(source, CONVERT):
            source = past_reshapes(source.all_input_nodes[0])
        return source, value(self.x).dtype, value(self.b).shape[0]

    def half(self, index: int) -> "Linear":
        return replace(self, start=index * self.width // 2, end=(index + 1) * self.width // 2)


@dataclass(frozen=True)
class Match:
    fusion: Fusion
    linears: tuple[Linear, ...]
    results: tuple[Node, ...]  # that its outputs replace
    arguments: dict[str, Any] = field(default_factory=dict)  # the operator's others


def past_reshapes(node: Node) -> Node:
    while is_call(node, *RESHAPES):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node, *through: Any) -> Iterator[Node]:
    """These are its users, or theirs if they are calls of `through`."""
    for user in node.users:
        yield from readers(user, *through) if is_call(user, *through) else [user]
