"""Names code and values in a way that holds from one process to the next."""

import ast
import hashlib
import inspect
import math
import re
import textwrap
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import triton.language as tl

SCALARS = (bool, int, str, type(None))
ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe(value: Any) -> Any:
    """As a JSON scalar."""
    if isinstance(value, tl.constexpr):
        return describe(value.value)
    if type(value) in SCALARS or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return str([describe(item) for item in value])
    if isinstance(value, partial):
        return f"{describe(value.func)} {describe([*value.args, *value.keywords.items()])}"
    if _is_code(value):
        return f"{_function(value).__name__} {source_digest(value)}"
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return describe(value.item())
    return ADDRESS.sub("", repr(value))


def source_digest(function: Any) -> str:
    """Of a function and, for a kernel, of all that it uses, wherever in their files they stand."""
    seen, waiting, texts = set(), [function], []
    while waiting:
        item = waiting.pop()
        if id(_function(item)) not in seen:
            seen.add(id(_function(item)))
            texts.append(_source(item))
            if not inspect.isfunction(item):
                for name, value in _references(_function(item), texts[-1]):
                    if _is_code(value) or inspect.isclass(value):
                        is_tritons = str(_function(value).__module__).startswith("triton.")
                        waiting += [value] * (not is_tritons)
                    elif not callable(value) or isinstance(value, tl.constexpr):
                        texts.append(f"{name}={describe(value)}")
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _is_code(value: Any) -> bool:
    return inspect.isfunction(_function(value))


def _function(value: Any) -> Any:
    """The Python function inside a @triton.jit one."""
    return getattr(value, "__dict__", {}).get("fn", value)


def _source(item: Any) -> str:
    if not inspect.isclass(item) and isinstance(text := getattr(item, "src", None), str):
        return text  # which libraries sometimes rewrite
    try:
        text = textwrap.dedent(inspect.getsource(_function(item)))
    except (OSError, TypeError):
        return str(_function(item).__qualname__)
    start = re.search(r"^(def|class) ", text, re.MULTILINE)  # its decorators hold the configs
    return text[start.start() :] if start else text


def _references(function: Any, text: str) -> Iterator[tuple[str, Any]]:
    if inspect.isclass(function):
        yield from ((name, value) for name, value in vars(function).items() if _is_code(value))
        return
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    own = function.__code__.co_varnames

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute) and isinstance(owner := resolve(node.value), ModuleType):
            return getattr(owner, node.attr, None)
        return scope.get(node.id) if isinstance(node, ast.Name) and node.id not in own else None

    for node in ast.walk(ast.parse(text)):
        if (value := resolve(node)) is not None and not isinstance(value, ModuleType):
            yield ast.unparse(node), value
