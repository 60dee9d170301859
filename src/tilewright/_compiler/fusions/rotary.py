"""This finds the rotary embedding of Q and K, in the form that transformers gives it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from tilewright._compiler.fusions.match import (
    Linear,
    Match,
    factors,
    past_reshapes,
    readers,
    unconverted,
)
from tilewright._compiler.fusions.norms import Norm, find_norm
from tilewright._compiler.nodes import RESHAPES, aten, is_call, sole_user, value
from tilewright._compiler.problems import has_few_rows
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import ROTARY

HEADS_FIRST = [0, 2, 1, 3]


class Rotation(NamedTuple):
    linear: Linear
    result: Node
    views: tuple[Node, ...]  # from the product's rows to the result's axes
    cos: Node
    sin: Node
    norm: Norm | None  # of each head


def find_rotary(graph: Graph) -> Iterator[Match]:
    """With few rows it is left to Inductor, which has a kernel to run for the cache anyway."""
    sums = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    rotations = [r for node in sums if (r := _rotation(node)) and not has_few_rows(r.linear.x)]
    rotated = {rotation.linear for rotation in rotations}
    waiting: dict[Any, Node] = {}
    # Each is read again when its turn comes, as an earlier fusion may have replaced its nodes.
    for node in (rotation.result for rotation in rotations):
        if not node.users or not (k := _rotation(node)):
            continue
        key = (
            k.linear.input,
            _table(k.cos),
            _table(k.sin),
            k.norm and (k.norm.eps, k.norm.adds_one),
        )
        if key not in waiting:
            waiting[key] = node
        elif (q := _rotation(waiting.pop(key))) and (match := _match(q, k, rotated)):
            yield match


def _match(q: Rotation, k: Rotation, rotated: set[Linear]) -> Match | None:
    arguments: dict[str, Any] = {"cos": _table(q.cos), "sin": _table(q.sin)}
    if q.norm and k.norm:
        arguments |= {"head_norm0": q.norm.weight, "head_norm1": k.norm.weight, **q.norm.options}
    match = Match(ROTARY, (q.linear, k.linear), (q.result, k.result), arguments)
    match = replace(match, views={q.result: q.views, k.result: k.views})
    if found := _values(q.linear, k.linear, rotated):
        linear, result, views = found
        match = replace(
            match,
            linears=(*match.linears, linear),
            results=(*match.results, result),
            views=match.views | views,
        )
    return match if match.is_closed else None


def _values(
    q: Linear, k: Linear, rotated: set[Linear]
) -> tuple[Linear, Node, dict[Node, tuple[Node, ...]]] | None:
    """Find V: the next product of the same input that is not rotated, or the rest of Q's."""
    if q.product is k.product:
        others = list(readers(q.product, *RESHAPES))
    else:
        others = sorted(readers(past_reshapes(q.x), *RESHAPES))
    for node in others:
        if (
            (linear := Linear.columns_of(node))
            and linear not in rotated
            and linear.input == q.input
        ):
            chain = [node]
            while (user := sole_user(chain[-1])) and len(chain) < 4:
                chain.append(user)
            # The cache copies a slice of one product, but an output of its own needs no copy.
            is_copied = len(chain) == 4 and is_call(chain[3], aten.clone.default)
            if is_copied and _is_heads(chain[1], linear) and _is_heads_first(chain[2]):
                return linear, chain[3], {chain[3]: (chain[1], chain[2])}
            return linear, node, {}
    return None


def _rotation(node: Node) -> Rotation | None:
    """`node` is `x * cos + cat([-second_half(x), first_half(x)]) * sin`."""
    if node.kwargs or not all(isinstance(term, Node) for term in node.args):
        return None
    for straight, crossed in (node.args, node.args[::-1]):
        for x, cos in factors(straight):
            for turned, sin in factors(crossed):
                if _is_turned(turned, x) and _are_tables(node, cos, sin):
                    return _traced_back(node, x, cos, sin)
    return None


def _traced_back(result: Node, x: Node, cos: Node, sin: Node) -> Rotation | None:
    """A norm may come before the heads are put first, as Qwen3's does, or after, as Gemma 3's."""
    norm = find_norm(x)
    heads_first = norm.source if norm else x
    if not _is_heads_first(heads_first):
        return None
    heads = heads_first.all_input_nodes[0]
    if not norm and (norm := find_norm(heads)):
        heads = norm.source
    linear = is_call(heads, *RESHAPES) and Linear.columns_of(past_reshapes(heads))
    if not linear or not _is_heads(heads, linear):
        return None
    return Rotation(linear, result, (heads, heads_first), cos, sin, norm)


def _is_heads(node: Node, linear: Linear) -> bool:
    shape = value(node).shape
    is_split = is_call(node, *RESHAPES) and len(shape) == 4
    return is_split and same([shape[2] * shape[3]], [linear.width]) and isinstance(shape[3], int)


def _is_heads_first(node: Node) -> bool:
    return is_call(node, aten.permute.default) and [*node.args[1]] == HEADS_FIRST  # type: ignore[misc]


def _is_turned(node: Any, x: Node) -> bool:
    if not is_call(node, aten.cat.default) or len(pieces := node.args[0]) != 2:
        return False
    if not is_call(pieces[0], aten.neg.default) or not same(value(node).shape, value(x).shape):
        return False
    *rest, size = value(x).shape
    return all(
        is_call(half, aten.slice.Tensor)
        and unconverted(half.args[0]) is x
        and same((*value(half).shape, *half.args[2:3], *half.args[4:]), (*rest, size // 2, start))
        for half, start in ((pieces[0].args[0], size // 2), (pieces[1], 0))
    )


def _are_tables(result: Node, *tables: Node) -> bool:
    """Each has a row for every token, which all heads share."""
    wanted = value(result)
    return all(
        is_call(table, aten.unsqueeze.default)
        and same(value(table).shape[1:], (1, *wanted.shape[2:]))
        and same(value(_table(table)).shape[1:], wanted.shape[2:])
        and value(table).dtype is wanted.dtype
        for table in tables
    )


def _table(node: Node) -> Node:
    """Each layer adds the heads' axis to it anew."""
    return node.all_input_nodes[0]
