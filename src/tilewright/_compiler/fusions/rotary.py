"""This finds the rotary embedding of Q and K, in the forms that transformers gives it."""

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
from tilewright._compiler.nodes import (
    CONVERT,
    RESHAPES,
    arguments_of,
    aten,
    is_call,
    sole_user,
    value,
)
from tilewright._compiler.problems import has_few_rows
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import ROTARY

HEADS_FIRST = [0, 2, 1, 3]


class Rotation(NamedTuple):
    linear: Linear
    total: Node  # of the terms with the cosines and with the sines
    result: Node
    views: tuple[Node, ...]  # from the product's rows to the result's axes
    cos: Node
    sin: Node
    norm: Norm | None  # of each head
    unrotated: int
    interleaved: bool


def find_rotary(graph: Graph) -> Iterator[Match]:
    """With few rows it is left to Inductor, which has a kernel to run for the cache anyway."""
    sums = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    rotations = [r for node in sums if (r := _rotation(node)) and not has_few_rows(r.linear.x)]
    rotated = {rotation.linear for rotation in rotations}
    waiting: dict[Any, Node] = {}
    # Each is read again when its turn comes, as an earlier fusion may have replaced its nodes.
    for node in (rotation.total for rotation in rotations):
        if not node.users or not (k := _rotation(node)):
            continue
        key = (
            k.linear.input,
            _table(k.cos),
            _table(k.sin),
            k.norm and (k.norm.eps, k.norm.adds_one),
            k.unrotated,
            k.interleaved,
        )
        if key not in waiting:
            waiting[key] = node
        elif (q := _rotation(waiting.pop(key))) and (match := _match(q, k, rotated)):
            yield match


def _match(q: Rotation, k: Rotation, rotated: set[Linear]) -> Match | None:
    arguments: dict[str, Any] = {"cos": _table(q.cos), "sin": _table(q.sin)}
    arguments |= {"unrotated": q.unrotated, "interleaved": q.interleaved}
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
    """`node` is `x * cos + crossed * sin`, where `crossed` has `(-b, a)` for each pair `(a, b)`."""
    if node.kwargs or not all(isinstance(term, Node) for term in node.args):
        return None
    for with_cos, with_sin in (node.args, node.args[::-1]):
        for x, cos in factors(with_cos):
            for crossed, sin in factors(with_sin):
                interleaved = _crosses_neighbours(crossed, x)
                if interleaved or _crosses_halves(crossed, x):
                    return _traced_back(node, x, cos, sin, interleaved)
    return None


def _traced_back(total: Node, x: Node, cos: Node, sin: Node, interleaved: bool) -> Rotation | None:
    """A norm may come before the heads are put first, as Qwen3's does, or after, as Gemma 3's."""
    turned, user = total, sole_user(total)
    if user and is_call(user, CONVERT) and value(total).dtype is not value(cos).dtype:
        turned = user  # Cohere's heads turn in fp32
    if not _are_tables(turned, cos, sin):
        return None
    x, result = _whole_heads(x, turned)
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
    unrotated, views = value(result).shape[-1] - value(turned).shape[-1], (heads, heads_first)
    return Rotation(linear, total, result, views, cos, sin, norm, unrotated, interleaved)


def _whole_heads(x: Node, turned: Node) -> tuple[Node, Node]:
    """Give the heads before and after, if `x` is their first columns and the rest are appended."""
    joined: Any = sole_user(turned)
    pieces = _two_pieces(joined)
    if not is_call(x, aten.slice.Tensor) or not pieces or pieces[0] is not turned:
        return x, turned
    whole, rotated = unconverted(x.all_input_nodes[0]), value(x).shape[-1]
    is_start = _is_columns(x, whole, range(rotated))
    if is_start and _is_columns(pieces[1], whole, range(rotated, value(whole).shape[-1])):
        return whole, joined
    return x, turned


def _is_heads(node: Node, linear: Linear) -> bool:
    shape = value(node).shape
    is_split = is_call(node, *RESHAPES) and len(shape) == 4
    return is_split and same([shape[2] * shape[3]], [linear.width]) and isinstance(shape[3], int)


def _is_heads_first(node: Node) -> bool:
    return is_call(node, aten.permute.default) and [*node.args[1]] == HEADS_FIRST  # type: ignore[misc]


def _crosses_halves(node: Node, x: Node) -> bool:
    """`node` is `cat([-x[..., half:], x[..., :half]], -1)`."""
    if not (pieces := _two_pieces(node)) or not (size := _pairs_columns(node, x)):
        return False
    return _are_crossed(pieces[0], pieces[1], x, range(size // 2), range(size // 2, size))


def _crosses_neighbours(node: Node, x: Node) -> bool:
    """`node` is `stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)`."""
    pieces = is_call(node, *RESHAPES) and _two_pieces(node.args[0])
    if not pieces or not (size := _pairs_columns(node, x)):
        return False
    if not all(is_call(p, aten.unsqueeze.default) and _is_last(p.args[1], p) for p in pieces):
        return False
    negated, kept = (piece.all_input_nodes[0] for piece in pieces)
    return _are_crossed(negated, kept, x, range(0, size, 2), range(1, size, 2))


def _pairs_columns(crossed: Node, x: Node) -> int:
    """Count the columns of both, or give 0 unless they have one shape and a fixed, even width."""
    size = value(crossed).shape[-1]
    is_even = isinstance(size, int) and size % 2 == 0
    return size if is_even and same(value(crossed).shape, value(x).shape) else 0


def _are_crossed(negated: Node, kept: Node, x: Node, firsts: range, seconds: range) -> bool:
    if not is_call(negated, aten.neg.default):
        return False
    source = unconverted(negated.all_input_nodes[0])
    return _is_columns(source, x, seconds) and _is_columns(kept, x, firsts)


def _two_pieces(node: Any) -> list[Node]:
    """Give the two tensors that `node` joins along its last axis, or else none."""
    if not is_call(node, aten.cat.default):
        return []
    given = arguments_of(node)
    return (
        [*given["tensors"]] if len(given["tensors"]) == 2 and _is_last(given["dim"], node) else []
    )


def _is_columns(node: Node, whole: Node, columns: range) -> bool:
    if not is_call(node, aten.slice.Tensor) or unconverted(node.all_input_nodes[0]) is not whole:
        return False
    given, size = arguments_of(node), value(whole).shape[-1]
    if node.all_input_nodes[1:] or not isinstance(size, int) or not _is_last(given["dim"], node):
        return False
    return range(size)[given["start"] : given["end"] : given["step"]] == columns


def _is_last(axis: Any, node: Node) -> bool:
    return axis in (-1, value(node).dim() - 1)


def _are_tables(turned: Node, *tables: Node) -> bool:
    """Each has a row for every token, which all heads share."""
    wanted = value(turned)
    return all(
        same(value(table).shape[1:], (1, *wanted.shape[2:])) and value(table).dtype is wanted.dtype
        for table in tables
    )


def _table(node: Node) -> Node:
    """Each layer adds the heads' axis to it anew."""
    return node.all_input_nodes[0] if is_call(node, aten.unsqueeze.default) else node
