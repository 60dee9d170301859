"""This finds the RMS norm ahead of a product with few rows, where its launch is what it costs.

Its input then has to be in memory, so the product before takes over the residual's addition. With
many rows, the norm's own pass makes that addition more cheaply than an epilogue does.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Node

from tilewright._compiler.fusions.match import (
    Match,
    factors,
    past_reshapes,
    readers,
    unconverted,
)
from tilewright._compiler.nodes import RESHAPES, aten, is_call, value
from tilewright._compiler.problems import has_few_rows
from tilewright._torch.symbolic import same


class Norm(NamedTuple):
    source: Node
    weight: Node
    eps: float
    adds_one: bool  # to the weight

    @property
    def options(self) -> dict[str, Any]:
        return {"eps": self.eps, "norm_adds_one": self.adds_one}


def with_norm(match: Match) -> Match | None:
    """Nothing else may read the norm's result, or it would be computed anyway."""
    x = match.linears[0].x
    normed, products = past_reshapes(x), {linear.product for linear in match.linears}
    if {*readers(normed, *RESHAPES)} != products or not (found := find_norm(normed)):
        return None
    source, weight, width = found.source, found.weight, value(x).shape[1]
    fits = same(value(weight).shape, [width]) and value(source).dtype is value(x).dtype
    if not fits or not has_few_rows(x):
        return None
    arguments = {"x": source, "norm": weight, **found.options}
    return replace(match, arguments=match.arguments | arguments)


def find_norm(normed: Node) -> Norm | None:
    for factor, scaled in factors(normed):
        weight = _less_one(factor) or factor
        for source, scale in factors(scaled):
            is_stored = weight.op in ("placeholder", "get_attr")
            fits = is_stored and same(value(weight).shape, value(source).shape[-1:])
            if fits and (eps := _epsilon(scale, source)) is not None:
                return Norm(source, weight, eps, adds_one=weight is not factor)
    return None


def _less_one(node: Node) -> Node | None:
    """Give `weight`, if `node` is `1 + weight`."""
    if not is_call(node, aten.add.Tensor, aten.add.Scalar) or node.kwargs:
        return None
    weight, constant = node.args
    is_one = isinstance(constant, int | float) and constant == 1
    return unconverted(weight) if is_one and isinstance(weight, Node) else None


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
        is_square = unconverted(squares.args[0]) is source
    else:
        is_square = (source, source) in factors(squares)
    by_rows = same(value(mean).shape, (*value(source).shape[:-1], 1))
    return eps if is_square and by_rows else None
