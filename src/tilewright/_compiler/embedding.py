"""An embedding's gradient is summed in a row for each token, not one for each word.

Inductor sums it in fp32 over the whole vocabulary and then narrows that, which moves five times the
bytes of the result.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright._compiler.nodes import (
    CONVERT,
    Builder,
    aten,
    erase_with_inputs,
    is_call,
    sole_user,
    value,
)
from tilewright._gpu.probe import probe
from tilewright._torch.kernels import MASKED_SUM
from tilewright._torch.symbolic import hint, same

MIN_WORDS_A_TOKEN = 2  # with fewer, the tokens' rows are no smaller


def sum_by_token(graph: Graph) -> None:
    for node in [node for node in graph.nodes if is_call(node, aten.index_put.default, MASKED_SUM)]:
        if _is_embedding_gradient(node):
            node.replace_all_uses_with(_by_token(node))
            erase_with_inputs([node])


def _operands(node: Any) -> Any:
    """These are the table, the indices, the rows to add, and whether they are added."""
    if is_call(node, MASKED_SUM):
        return node.args[0], *node.args[2:], True
    return (*node.args, False)[:4]


def _is_embedding_gradient(node: Node) -> bool:
    zeros, indices, rows, accumulates = _operands(node)
    is_sum = accumulates and is_call(zeros, aten.full.default) and zeros.args[1] == 0
    if not is_sum or len(indices) != 1 or not is_call(user := sole_user(node), CONVERT):
        return False
    table, words = value(node), value(indices[0])
    return bool(
        probe(table.device)
        and table.dim() == 2
        and words.dtype in (torch.int32, torch.int64)
        and same(value(rows).shape, (*words.shape, table.shape[1]))
        and value(user).element_size() < table.element_size()
        and hint(table.shape[0]) >= MIN_WORDS_A_TOKEN * hint(words.numel())
    )


def _by_token(node: Node) -> Node:
    """Each word takes the row of any one of its tokens. Row 0 is for words that have none."""
    zeros, (words,), rows, _ = _operands(node)
    build, (vocabulary, width) = Builder(node), zeros.args[0]
    if is_call(node, MASKED_SUM):  # where the mask is off, a word may be out of range
        zero = build(aten.full.default, [], 0, dtype=value(rows).dtype, device=value(rows).device)
        rows = build(aten.where.self, node.args[1], rows, zero)
        words = build(aten.remainder.Scalar, words, vocabulary)
    words, rows = build.reshaped(words, -1), build.rows_of(rows)
    (tokens,), where = build.sizes(words), {"device": value(node).device}
    numbers = build(
        torch.ops.prims.iota.default,
        tokens,
        start=1,
        step=1,
        dtype=torch.int64,
        requires_grad=False,
        **where,
    )
    unused = build(aten.full.default, [vocabulary], 0, dtype=torch.int64, **where)
    row_of_word = build(aten.index_put.default, unused, [words], numbers)
    count = tokens + 1 if isinstance(tokens, int) else build(operator.add, tokens, 1)
    empty = build(aten.full.default, [count, width], 0, dtype=value(node).dtype, **where)
    row_of_token = build(aten.index.Tensor, row_of_word, [words])
    sums = build(aten.index_put.default, empty, [row_of_token], rows, True)
    return build(aten.index.Tensor, sums, [row_of_word])
