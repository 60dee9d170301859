"""Keeps Inductor's own patterns from changing what a graph of our backend computes.

In torch 2.11 a pattern matches whatever keywords it does not mention, such as the `alpha` of a sum.
Its precompiled patterns, such as attention's, also match any constant: a divisor, or a softmax's
axis. Later releases check both themselves.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

from torch._inductor import pattern_matcher
from torch.fx import Node

from tilewright._core.patches import EXACT_PATTERNS

# These say where and how a tensor is stored, and not what its values are.
STORAGE_KEYWORDS = ("device", "layout", "memory_format", "pin_memory", "requires_grad")
SCALES = ("inv_scale", "inv_scale_factor", "scale_factor")  # as the attention patterns name them
PRECOMPILED = "search_fn_pattern"  # without which a pattern's check traces it for the real operands


@cache
def make_exact(applies: Callable[[], bool]) -> None:
    """Wrap Inductor's matcher. It is left as it is unless the graph in hand `applies`."""
    with EXACT_PATTERNS.guard():
        kind: Any = pattern_matcher.PatternMatcherPass
        stock = kind.apply

        def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not applies():
                return stock(self, *args, **kwargs)
            exact = None
            with EXACT_PATTERNS.guard():
                exact = _with_exact_checks(self)
            return 0 if exact is None else stock(exact, *args, **kwargs)

        kind.apply = apply


def _with_exact_checks(matcher: Any) -> Any:
    exact = copy.copy(matcher)
    exact.patterns = defaultdict(list)
    for key, entries in matcher.patterns.items():
        for entry in map(copy.copy, entries):
            entry.extra_check = partial(_check, entry.extra_check)
            exact.patterns[key].append(entry)
    return exact


def _check(stock: Any, match: Any) -> Any:
    check = None
    with EXACT_PATTERNS.guard():
        if not _ignores_a_keyword(match) and _has_positive_scales(match):
            check = _with_real_constants(stock)
    return check is not None and check(match)


def _ignores_a_keyword(match: Any) -> bool:
    for pattern, node in match.ctx.pattern_to_node.items():
        if isinstance(pattern, pattern_matcher.CallFunction) and hasattr(node, "kwargs"):
            ignored = node.kwargs.keys() - pattern.kwargs.keys() - set(STORAGE_KEYWORDS)
            if any(_matters(node, name) for name in ignored):
                return True
    return False


def _matters(node: Node, keyword: str) -> bool:
    """Whether an operator's keyword has another value than its default."""
    parameters = getattr(getattr(node.target, "_schema", None), "arguments", ())
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return keyword in defaults and node.kwargs[keyword] != defaults[keyword]


def _has_positive_scales(match: Any) -> bool:
    """Fused attention takes a row's maximum before it scales the row."""
    scales = (match.kwargs.get(name) for name in SCALES)
    return all(scale > 0 for scale in scales if isinstance(scale, int | float))


def _with_real_constants(check: Any) -> Any:
    """Copy a pattern's check, without the precompiled form that it would take on trust."""
    if not isinstance(check, FunctionType) or PRECOMPILED not in check.__code__.co_freevars:
        return check
    cells = list(check.__closure__ or ())
    cells[check.__code__.co_freevars.index(PRECOMPILED)] = CellType(None)
    return FunctionType(check.__code__, check.__globals__, closure=tuple(cells))
