"""This finds a language model's head, with the softmax of its cross-entropy loss."""

import operator
from typing import Any

import torch
from torch.fx import Node

from tilewright._compiler.fusions.match import Linear, Match, readers
from tilewright._compiler.nodes import CONVERT, RESHAPES, aten, is_call, sole_user, value
from tilewright._torch.inductor import PREPARE_SOFTMAX
from tilewright._torch.symbolic import same
from tilewright.ops._fused.fusions import LOGITS

MAX_CAP = 128  # our tanh has an error in proportion to the cap


def find_logits(node: Node) -> Match | None:
    """The loss then reads only one logit a row, so the pass over all of them goes.

    The logits are stored without any cap, which their other readers still apply.
    """
    if (linear := Linear.of(node)) is None:
        return None
    caps = (_capped(reader) for reader in readers(node, *RESHAPES, CONVERT))
    for source, cap in [(node, None), *filter(None, caps)]:
        for reader in readers(source, *RESHAPES, CONVERT):
            found = is_call(reader, PREPARE_SOFTMAX, aten.amax.default) and _statistics(reader)
            logits = reader.all_input_nodes[0]
            if found and _is_only_gathered(logits, found[1]) and _is_widened(logits, node):
                return Match(LOGITS, (linear,), (node, *found), {"cap": cap})
    return None


def _capped(quotient: Node) -> tuple[Node, float] | None:
    """Find `tanh(logits / cap) * cap` from its division, and give it with the cap."""
    tanh = sole_user(quotient)
    if not is_call(quotient, aten.div.Tensor) or not tanh or not is_call(tanh, aten.tanh.default):
        return None
    cap = quotient.args[1]
    if not isinstance(cap, int | float) or not 0 < cap <= MAX_CAP:
        return None
    products = (user for user in tanh.users if is_call(user, aten.mul.Tensor))
    return next(((user, float(cap)) for user in products if user.args == (tanh, cap)), None)


def _statistics(first: Node) -> tuple[Node, Node] | None:
    """These are each row's maximum and its sum of exponentials. On a GPU, one node gives both."""
    logits = first.all_input_nodes[0]
    found: Any
    if is_call(first, PREPARE_SOFTMAX):
        parts = {user.args[1]: user for user in first.users if is_call(user, operator.getitem)}
        found = parts.get(0), parts.get(1)
    else:
        shifted = (user for user in first.users if is_call(user, aten.sub.Tensor))
        exact = (s for s in shifted if s.args == (logits, first) and not s.kwargs)
        powers = (user for s in exact for user in s.users if is_call(user, aten.exp.default))
        sums = (user for p in powers if is_call(user := sole_user(p), aten.sum.dim_IntList))
        found = first, next(sums, None)
    column = (*value(logits).shape[:-1], 1)
    return found if all(node and same(value(node).shape, column) for node in found) else None


def _is_only_gathered(logits: Node, total: Node) -> bool:
    shifted = (user for user in logits.users if is_call(user, aten.sub.Tensor))
    steps = (aten.sub.Tensor, aten.exp.default, *RESHAPES)
    last = (user for node in shifted for user in readers(node, *steps))
    return all(user is total or is_call(user, aten.gather.default) for user in last)


def _is_widened(logits: Node, product: Node) -> bool:
    """They have the product's rows, and are never rounded to another type."""
    if not same(value(logits).shape[-1:], value(product).shape[-1:]):
        return False
    while logits is not product:
        if value(logits).dtype not in (torch.float32, value(product).dtype):
            return False
        logits = logits.all_input_nodes[0]
    return True
