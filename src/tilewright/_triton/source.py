"""Names code and values in a way that holds from one process to the next."""

import ast
import hashlib
import inspect
import io
import math
import re
import sys
import textwrap
import tokenize
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl
from triton import KernelInterface

from tilewright._core.store.entry import Edition
from tilewright._triton.jit import innermost

SCALARS = (bool, int, str, type(None))
ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# No kernel of a user's is reached through these.
LIBRARIES = {"torch", "triton", "tilewright", "numpy", *sys.stdlib_module_names} - {"__main__"}

CodeOf = Callable[[Any], str]  # gives the part of a function's or a class's text that counts


def text_of(item: Any) -> str:
    """Give the source of a function, a kernel or a class, without its decorators."""
    if not inspect.isclass(item) and isinstance(getattr(item, "src", None), str):
        return str(item.src)  # which libraries sometimes rewrite
    text = _lines_of(item)
    start = re.search(r"^(def|class) ", text, re.MULTILINE)
    return text[start.start() :] if start else text


def code_of(item: Any) -> str:
    """Give that source without its comments, docstrings and blank lines."""
    if getattr(item, "__name__", "") == "<lambda>":
        # On a decorator's line, it comes with the rest of the definition.
        return _without_comments(re.split(r"\n(?=@|def )", _lines_of(item))[0])
    return _without_comments(text_of(item))


def describe(value: Any, code_of: CodeOf = code_of) -> Any:
    """Describe a value as a JSON scalar."""
    if isinstance(value, tl.constexpr):
        return describe(value.value, code_of)
    if type(value) in SCALARS or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return str([describe(item, code_of) for item in value])
    if isinstance(value, partial):
        bound = [*value.args, *value.keywords.items()]
        return f"{describe(value.func, code_of)} {describe(bound, code_of)}"
    if _is_code(value):
        return f"{_function(value).__name__} {source_digest(value, code_of=code_of)}"
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return describe(value.item())
    return ADDRESS.sub("", repr(value))


def edition_of(function: Any) -> Edition | None:
    """Name where a kernel or a function is defined, and its code, but no constant that it reads.

    What it closes over is a part of the place: a factory's kernels are no edits of each other.
    """
    own = _function(function)
    if not inspect.isfunction(own) or own.__name__ == "<lambda>":
        return None
    is_script = own.__module__ == "__main__"
    home = Path(own.__globals__.get("__file__", "")).name if is_script else own.__module__
    place = [str(home), own.__qualname__]
    code, is_kernel = [source_digest(function, with_values=False)], own is not function
    for cell in own.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            held = cell.cell_contents
            place.append(str(describe(held)) if is_kernel else launched_digest(held))
    if not is_kernel:
        code.append(launched_digest(function, with_values=False))
    return Edition(digest(place), digest(code))


def source_digest(function: Any, with_values: bool = True, code_of: CodeOf = code_of) -> str:
    """Digest a function and, for a kernel, all that it uses, wherever that is defined."""
    seen, waiting, texts = set(), [function], []
    while waiting:
        item = waiting.pop()
        if id(_function(item)) in seen:
            continue
        seen.add(id(_function(item)))
        texts.append(code_of(item))
        if inspect.isfunction(item):
            continue
        for name, value in _references(_function(item), text_of(item)):
            if _is_code(value) or inspect.isclass(value):
                if not str(_function(value).__module__).startswith("triton."):
                    waiting.append(value)
            elif with_values and (not callable(value) or isinstance(value, tl.constexpr)):
                texts.append(f"{name}={describe(value, code_of)}")
    return digest(texts)


def launched_digest(function: Any, with_values: bool = True) -> str:
    """Digest the kernels that a Python function reaches by name, through any others."""
    seen, waiting, digests = {}, [function], set()
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item  # which keeps the id its own
            if isinstance(item, KernelInterface):
                digests.add(source_digest(innermost(item), with_values))
            else:
                waiting += _named_by(item)
    return digest(sorted(digests))


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _named_by(item: Any) -> list[Any]:
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if inspect.ismethod(item):
        return [item.__func__, type(item.__self__)]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    kind = item if inspect.isclass(item) or inspect.isfunction(item) else type(item)
    if str(kind.__module__).partition(".")[0] in LIBRARIES:
        return [item.__wrapped__] if callable(item) and hasattr(item, "__wrapped__") else []
    if not inspect.isfunction(item):
        return list(vars(kind).values())
    names, codes = set(), [item.__code__]
    for code in codes:
        names |= set(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    values = [*(item.__defaults__ or ()), *(item.__globals__.get(name) for name in names)]
    for cell in item.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            values.append(cell.cell_contents)
    modules = set()
    for value in values:  # which grows by the modules' attributes
        if isinstance(value, ModuleType) and value not in modules:
            modules.add(value)
            values += map(vars(value).get, names)
    return values


@lru_cache(maxsize=1024)
def _without_comments(text: str) -> str:
    tokens: list[tokenize.TokenInfo] = []
    with suppress(tokenize.TokenError, SyntaxError):  # a lambda's lines may end inside brackets
        tokens += tokenize.generate_tokens(io.StringIO(text).readline)
    code = [token for token in tokens if token.type not in (tokenize.COMMENT, tokenize.NL)]
    breaks = {tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT}
    comments = [token for token in tokens if token.type == tokenize.COMMENT]
    for before, token, after in zip(code, code[1:], code[2:], strict=False):
        if token.type == tokenize.STRING and {before.type, after.type} <= breaks:
            comments.append(token)
    lines = text.split("\n")
    for (top, left), (bottom, right) in sorted((c.start, c.end) for c in comments)[::-1]:
        lines[top - 1 : bottom] = [lines[top - 1][:left] + lines[bottom - 1][right:]]
    return "".join(f"{line.rstrip()}\n" for line in lines if line.strip())


def _is_code(value: Any) -> bool:
    return inspect.isfunction(_function(value))


def _function(value: Any) -> Any:
    """A `@triton.jit` function has a Python function inside it."""
    return getattr(value, "__dict__", {}).get("fn", value)


def _lines_of(item: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(_function(item)))
    except (OSError, TypeError):
        return str(_function(item).__qualname__)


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
