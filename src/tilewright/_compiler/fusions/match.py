"""A `Match` is a piece of a graph that one fused product can stand for."""

import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.fx import Node

from tilewright._compiler.nodes import CONVERT, RESHAPES, aten, is_call, is_tensor, value
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import Fusion

SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class Columns(NamedTuple):
    """A run of a matrix's columns."""

    product: Node
    start: int
    width: int

    @classmethod
    def of(cls, node: Node) -> "Columns | None":
        arguments: Any = node.args
        if is_call(node, operator.getitem) and is_call(arguments[0], *SPLITS):
            source = arguments[0].args[0]
        elif is_call(node, aten.slice.Tensor):
            source = arguments[0]
        else:
            return None
        product, part, whole = past_reshapes(source), value(node), value(source)
        start, width = part.storage_offset() - whole.storage_offset(), part.shape[-1]
        if value(product).dim() != 2 or not isinstance(start, int) or not isinstance(width, int):
            return None
        rows = (*part.shape[:-1], value(product).shape[1])
        is_run = same((*whole.shape, part.stride(-1)), (*rows, 1))
        return cls(product, start, width) if is_run else None


@dataclass(frozen=True)
class Linear:
    """It is some columns of `product`, which is `x @ b + bias`."""

    product: Node
    start: int
    width: int

    # These are looked up each time, as another fusion may have replaced them since.

    @property
    def x(self) -> Any:
        return self.product.args[-2]

    @property
    def b(self) -> Any:
        return self.product.args[-1]

    @property
    def bias(self) -> Any:
        return self.product.args[0] if is_call(self.product, aten.addmm.default) else None

    @classmethod
    def of(cls, node: Node) -> "Linear | None":
        if not is_call(node, aten.mm.default, aten.addmm.default) or node.kwargs:
            return None
        k, n = value(node.args[-1]).shape
        if not (isinstance(k, int) and isinstance(n, int) and k > 1):
            return None
        linear = cls(node, 0, n)
        return linear if not linear.bias or same(value(linear.bias).shape, [n]) else None

    @classmethod
    def columns_of(cls, node: Node) -> "Linear | None":
        """`node` is a product, or a run of its columns."""
        if (run := Columns.of(node)) is None:
            return cls.of(node)
        linear = cls.of(run.product)
        return linear and replace(linear, start=run.start, width=run.width)

    @property
    def input(self) -> Hashable:
        """It is equal for products of one input, which each may have reshaped or autocast."""
        source = past_reshapes(self.x)
        if is_call(source, CONVERT):
            source = past_reshapes(source.all_input_nodes[0])
        return source, value(self.x).dtype, value(self.b).shape[0]


@dataclass(frozen=True)
class Match:
    fusion: Fusion
    linears: tuple[Linear, ...]
    results: tuple[Node, ...]  # that its outputs replace
    arguments: dict[str, Any] = field(default_factory=dict)  # the operator's others
    views: dict[Node, tuple[Node, ...]] = field(default_factory=dict)  # from an output to a result

    @property
    def is_closed(self) -> bool:
        return lead_only_to([linear.product for linear in self.linears], self.results)


def lead_only_to(products: list[Node], results: tuple[Node, ...]) -> bool:
    """Whether all that is made of the products reaches the rest of the graph by the results."""
    last, inside = max(results), list(products)
    for node in inside:
        if node not in results:
            if any(user > last for user in node.users):
                return False
            inside += [user for user in node.users if user not in inside]
    return not any(node.is_impure() for node in inside)


def past_reshapes(node: Node) -> Node:
    while is_call(node, *RESHAPES):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node, *through: Any) -> Iterator[Node]:
    """These are its users, or theirs if they are calls of `through`."""
    for user in node.users:
        yield from readers(user, *through) if is_call(user, *through) else [user]


def unconverted(node: Node) -> Node:
    """Rounding on the way may be left out, though not that to a type of one byte."""
    while is_call(node, CONVERT) and all(map(_is_wide, (node, node.args[0]))):
        node = node.all_input_nodes[0]
    return node


def factors(node: Any) -> list[tuple[Node, Node]]:
    """A multiplication's two tensors come in both orders."""
    node = unconverted(node)
    if not is_call(node, aten.mul.Tensor) or not all(map(is_tensor, node.args)):
        return []
    first, second = map(unconverted, node.args)
    return [(first, second), (second, first)]


def _is_wide(node: Any) -> bool:
    return bool(value(node).is_floating_point() and value(node).element_size() > 1)
