"""Recognises an activation by what it computes, however it was written or decomposed."""

from functools import cache, partial

from torch import Tensor
from torch.fx import Node

from tilewright._compiler import formulas
from tilewright._compiler.formulas import OPERATORS, Formula, NotUnderstoodError
from tilewright._compiler.nodes import aten, is_call, sole_user, value
from tilewright.ops._gemm.activation import activations, early_activations
from tilewright.ops._gemm.vendor import apply_epilogue

MAX_NODES = 16


def find_activation(source: Node) -> tuple[str, Node] | None:
    """Find its name and last node, if nothing else reads `source` or a step on the way."""
    if (user := sole_user(source)) and is_call(user, aten.relu.default):
        return "relu", user
    known, unread = {source: formulas.inputs(1)[0]}, set(source.users)
    while unread and len(known) <= MAX_NODES and value(source).is_floating_point():
        node = min(unread)
        if not is_call(node, *OPERATORS):
            return None
        try:
            known[node] = formulas.formula_of(node, known)
        except NotUnderstoodError:
            return None
        unread.remove(node)
        if not unread and (name := _name_of(known[node])):
            return name, node
        unread |= node.users.keys()
    return None


def _name_of(formula: Formula) -> str | None:
    for name in (name for name in early_activations() if activations()[name].is_smooth):
        if (wanted := _formula_of(name)) and formulas.are_equal(formula, wanted[0]):
            return name
    return None


@cache
def _formula_of(name: str) -> list[Formula] | None:
    return formulas.formulas_of(partial(_activated, name), 1)


def _activated(name: str, x: Tensor) -> list[Tensor]:
    return [apply_epilogue(x, name)]
