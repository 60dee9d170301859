"""A location says where another process can find a kernel again."""

import ast
import importlib
import os
import sys
from functools import cache
from pathlib import Path
from symtable import symtable
from types import ModuleType
from typing import Any, NamedTuple

from triton.runtime import KernelInterface

Location = dict[str, Any]

DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def locate(kernel: Any, likeliest: str) -> Location:
    """The location names the global that holds the kernel, perhaps inside other decorators."""
    for name in (likeliest, "__main__", *list(sys.modules)):
        module = sys.modules.get(name)
        for variable, value in list(getattr(module, "__dict__", {}).items()):
            layers = _layers(value)
            if (depth := next((i for i, x in enumerate(layers) if x is kernel), None)) is not None:
                return {"name": variable, "depth": depth, **_origin(name, module)}
    raise LookupError("no module's global holds it, so it cannot be found again")


def find(location: Location) -> Any:
    """This imports the kernel's module. Of a script, it runs only what the definition needs."""
    if (root := location["root"]) not in sys.path and os.path.isdir(root):
        sys.path.append(root)
    if "script" in location:
        module = _definitions(Path(root, location["script"]), location["name"], location["module"])
    else:
        module = importlib.import_module(location["module"])
    return _layers(getattr(module, location["name"]))[location["depth"]]


def _layers(value: Any) -> list[Any]:
    # By type: a lazy module's isinstance would import things.
    is_kernel = issubclass(type(value), KernelInterface)
    return [value, *_layers(getattr(value, "fn", None))] if is_kernel else []


def _origin(name: str, module: Any) -> Location:
    if not getattr(module, "__file__", None):
        raise LookupError("it was not defined in a file")
    file, is_main = Path(module.__file__).absolute(), name in ("__main__", "__mp_main__")
    name = getattr(module.__spec__, "name", file.stem) if is_main else name
    root = file.parents[name.count(".") * bool(module.__spec__) + (file.stem == "__init__")]
    script = {"script": str(file.relative_to(root))} if is_main else {}
    return {"module": name, "root": str(root), **script}


@cache
def _definitions(script: Path, wanted: str, name: str) -> ModuleType:
    statements = [s for s in ast.parse(script.read_bytes()).body if not _is_main_guard(s)]
    uses = {statement: _uses(statement) for statement in statements}
    needed, kept = {wanted, "sys.path"}, set[ast.stmt]()
    while more := [s for s in statements if s not in kept and uses[s].writes & needed]:
        kept.update(more)
        needed.update(*(uses[statement].reads for statement in more))
    module = ModuleType(f"{name}_as_recorded")
    module.__file__, module.__package__ = str(script), name.rpartition(".")[0]
    sys.modules[module.__name__] = module
    tree = ast.Module([s for s in statements if s in kept or _imports_unnamed(s)], [])
    exec(compile(tree, script, "exec", dont_inherit=True), vars(module))
    return module


class _Uses(NamedTuple):
    reads: set[str]
    writes: set[str]  # binds, or builds up as `configs.append(...)` does


def _uses(statement: ast.stmt) -> _Uses:
    """Only globals count."""
    reads, top = set[str](), symtable(ast.unparse(statement), "script", "exec")
    for scope in (scopes := [top]):
        scopes += scope.get_children()
        reads |= {s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced()}
    writes = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    for node in () if isinstance(statement, DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "insert"):
            writes.add(ast.unparse(node.value))
    return _Uses(reads, writes)


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _imports_unnamed(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.ImportFrom):
        return False
    return statement.module == "__future__" or statement.names[0].name == "*"
