"""This finds the RMS norm ahead of a product with few rows, where a launch costs more than it."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from tilewright._compiler.fusions.match import Match, past_reshapes, readers
from tilewright._compiler.nodes import CONVERT, RESHAPES, aten, is_call, is_tensor, value
from tilewright._torch.symbolic import hint, same
from tilewright.ops._fused.space import MAX_NORM_ROWS


def with_norm(match: Match) -> Match | None:
    """Nothing else may read the norm's result, or it would be computed anyway."""
    x = match.linears[0].x
    normed, products = past_reshapes(x), {linear.product for linear in match.linears}
    if hint(value(x).shape[0]) > MAX_NORM_ROWS or {*readers(normed, *RESHAPES)} != products:
        return None
    for weight, scaled in _factors(normed):
        for source, scale in _factors(scaled):
            eps, row = _epsilon(scale, source), value(x).shape[1:]
            fits = same(value(weight).shape, row) and same(value(source).shape[-1:], row)
            is_stored = weight.op in ("placeholder", "get_attr")
            if eps is not None and fits and is_stored and value(source).dtype is value(x).dtype:
                found = {"x": source, "norm": weight, "eps": eps}
                return replace(match, arguments=match.arguments | found)
    return None


def _unconverted(node: Node) -> Node:
    """A norm may round on the way. It must not, though, pass through a type of fewer bytes."""
    while is_call(node, CONVERT) and all(map(_is_wide, (node, node.args[0]))):
        node = node.all_input_nodes[0]
    return node


def _is_wide(node: Any) -> bool:
    return bool(value(node).is_floating_point() and value(node).element_size() > 1)


def _factors(node: Node) -> list[tuple[Node, Node]]:
    """A multiplication's two tensors come in both orders."""
    node = _unconverted(node)
    if not is_call(node, aten.mul.Tensor) or not all(map(is_tensor, node.args)):
        return []
    first, second = map(_unconverted, node.args)  # type: ignore[arg-type]
    return [(first, second), (second, first)]


def _epsilon(scale: Node, source: Node) -> float | None:
    """`scale` must be `rsqrt(mean(source ** 2) + eps)`, by rows."""
    if not is_call(scale, aten.rsqrt.default):
        return None
    total: Any = scale.args[0]
    if not is_call(total, aten.add.Tensor, aten.add.Scalar) or total.kwargs:
        return None
    mean, eps = total.args
    if not isinstance(eps, float) or not is_call(mean, aten.mean.dim):
        return None
    squares = mean.args[0]
    if is_call(squares, aten.pow.Tensor_Scalar) and squares.args[1] == 2:
        is_square = _unconverted(squares.args[0]) is source
    else:
        is_square = (source, source) in _factors(squares)
    by_rows = same(value(mean).shape, (*value(source).shape[:-1], 1))
    return eps if is_square and by_rows else None
