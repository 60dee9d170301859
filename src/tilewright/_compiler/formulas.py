"""Proves that two pointwise expressions are the same function, however each was written.

Each becomes a polynomial in its inputs and in atoms such as `sigmoid(p)`, where `p` is a polynomial
too. They are equal if their coefficients are. What has no such form is equal to nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from tilewright._compiler.nodes import CONVERT, RESHAPES, aten, is_call, value
from tilewright._torch.inductor import decomposed

TOLERANCE = 5e-6  # of constants that are written to six digits; GELU's two forms differ far more
CANCELLED = 1e-12  # of the terms that a coefficient is the sum of
MAX_TERMS, MAX_POWER = 64, 8

Monomial = tuple[int, ...]  # the numbers of its atoms, sorted, each as often as its power
Formula = dict[Monomial, float]

# Each atom is a function's name and its argument. An input is an atom too, with no argument.
_atoms: list[tuple[str, Formula]] = []


class NotUnderstoodError(Exception):
    pass


def inputs(count: int) -> list[Formula]:
    return [_atom(f"input {index}", {}) for index in range(count)]


def formula_of(node: Node, known: Mapping[Node, Formula]) -> Formula:
    """Work out a node of `OPERATORS` or a reshape, given the formulas of its inputs."""
    if is_call(node, *RESHAPES):
        return known[node.all_input_nodes[0]]
    if is_call(node, CONVERT):
        # Rounding on the way may be left out, though not that to integers or to one byte.
        if not value(node).is_floating_point() or value(node).element_size() == 1:
            raise NotUnderstoodError
        return known[node.all_input_nodes[0]]
    if not is_call(node, *RULES) or node.kwargs.keys() - {"alpha"}:
        raise NotUnderstoodError
    operands = [_operand(given, known) for given in (*node.args, *node.kwargs.values())]
    return RULES[node.target](*operands)


def formulas_of(form: Callable[..., Sequence[torch.Tensor]], count: int) -> list[Formula] | None:
    """Work out the results of a PyTorch function of `count` tensors, as a graph would spell it."""
    graph = decomposed(form, count)
    known = dict(zip(graph.find_nodes(op="placeholder"), inputs(count), strict=True))
    try:
        for node in graph.nodes:
            if node.op == "call_function":
                known[node] = formula_of(node, known)
    except NotUnderstoodError:
        return None
    results: Any = graph.output_node().args[0]
    return [known[result] for result in results]


def are_equal(first: Formula, second: Formula) -> bool:
    return first.keys() == second.keys() and all(
        math.isclose(first[term], second[term], rel_tol=TOLERANCE) for term in first
    )


def _operand(given: Any, known: Mapping[Node, Formula]) -> Formula:
    if isinstance(given, Node) and given in known:
        return known[given]
    if isinstance(given, int | float) and math.isfinite(given):
        return _constant(given)
    raise NotUnderstoodError


def _constant(number: float) -> Formula:
    return {(): float(number)} if number else {}


def _collected(terms: Iterable[tuple[Monomial, float]]) -> Formula:
    parts: dict[Monomial, list[float]] = defaultdict(list)
    for monomial, coefficient in terms:
        parts[monomial].append(coefficient)
    if len(parts) > MAX_TERMS:
        raise NotUnderstoodError
    sums = {monomial: (sum(each), max(map(abs, each))) for monomial, each in parts.items()}
    return {m: total for m, (total, largest) in sums.items() if abs(total) > CANCELLED * largest}


def _product(first: Formula, second: Formula) -> Formula:
    if not first or not second:  # a factor of zero would erase the other's infinities and NaNs
        raise NotUnderstoodError
    pairs = ((a, b) for a in first for b in second)
    return _collected((tuple(sorted(a + b)), first[a] * second[b]) for a, b in pairs)


def _scaled(formula: Formula, factor: float) -> Formula:
    return {monomial: factor * coefficient for monomial, coefficient in formula.items()}


def _sum(first: Formula, second: Formula, alpha: Formula | None = None) -> Formula:
    second = second if alpha is None else _product(second, alpha)
    return _collected([*first.items(), *second.items()])


def _difference(first: Formula, second: Formula, alpha: Formula | None = None) -> Formula:
    return _sum(first, _scaled(second, -1), alpha)


def _power(base: Formula, exponent: Formula) -> Formula:
    count = exponent.get((), 0)
    if exponent.keys() != {()} or count not in range(1, MAX_POWER + 1):
        raise NotUnderstoodError
    return reduce(_product, [base] * int(count))


def _reciprocal(formula: Formula) -> Formula:
    """Only a constant is understood, and `c + c * exp(p)`, which gives a sigmoid."""
    constant, others = formula.get(()), [monomial for monomial in formula if monomial]
    if constant and not others:
        return _constant(1 / constant)
    if constant and len(others) == len(others[0]) == 1 and formula[others[0]] == constant:
        name, argument = _atoms[others[0][0]]
        if name == "exp":
            return _scaled(_sigmoid(_scaled(argument, -1)), 1 / constant)
    raise NotUnderstoodError


def _sigmoid(argument: Formula) -> Formula:
    if _is_negative(argument):
        return _difference(_constant(1), _atom("sigmoid", _scaled(argument, -1)))
    return _atom("sigmoid", argument)


def _tanh(argument: Formula) -> Formula:
    return _difference(_scaled(_sigmoid(_scaled(argument, 2)), 2), _constant(1))


def _erf(argument: Formula) -> Formula:
    sign = -1 if _is_negative(argument) else 1
    return _scaled(_atom("erf", _scaled(argument, sign)), sign)


def _is_negative(formula: Formula) -> bool:
    """Of a formula and its negation, this holds for exactly one."""
    return bool(formula) and formula[min(formula)] < 0


def _atom(name: str, argument: Formula) -> Formula:
    for number, (known_name, known_argument) in enumerate(_atoms):
        if known_name == name and are_equal(known_argument, argument):
            return {(number,): 1.0}
    _atoms.append((name, argument))
    return {(len(_atoms) - 1,): 1.0}


RULES: dict[Any, Callable[..., Formula]] = {
    aten.add.Tensor: _sum,
    aten.add.Scalar: _sum,
    aten.sub.Tensor: _difference,
    aten.mul.Tensor: _product,
    aten.mul.Scalar: _product,
    aten.div.Tensor: lambda first, second: _product(first, _reciprocal(second)),
    aten.reciprocal.default: _reciprocal,
    aten.neg.default: lambda formula: _scaled(formula, -1),
    aten.pow.Tensor_Scalar: _power,
    aten.exp.default: lambda formula: _atom("exp", formula),
    aten.relu.default: lambda formula: _atom("relu", formula),
    aten.sigmoid.default: _sigmoid,
    aten.tanh.default: _tanh,
    aten.erf.default: _erf,
}
OPERATORS = (*RULES, CONVERT)
