"""An `Excerpt` runs chosen functions of an installed package without importing the package.

Importing an engine takes many seconds, and needs its compiled extensions and a running server's
settings. Its kernel and the launcher around it need neither. So each name that they use is defined
when it is first looked up, from the one statement of its file that binds it.
"""

import __future__

import ast
import builtins
import copy
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import SimpleNamespace
from typing import Any

IMPORTABLE = {"torch", "triton", *sys.stdlib_module_names}


class MissingError(Exception):
    """The package lacks a file or a name, or gets it in a way that an excerpt cannot."""


# An engine's code raises these where it is not as we know it.
MISREAD = (MissingError, NameError, AttributeError, TypeError, ImportError, SyntaxError)


class Excerpt:
    def __init__(self, folder: Path, stand_ins: Mapping[str, Any]) -> None:
        """A stand-in takes the place of its name in every file."""
        self.folder, self.stand_ins = folder, stand_ins
        self._modules: dict[str, Module] = {}

    def file_of(self, module: str) -> Path | None:
        path = self.folder.joinpath(*module.split(".")[1:])
        files = (path / "__init__.py", path.with_suffix(".py"))
        return next((file for file in files if file.is_file()), None)

    def class_statement(self, module: "Module", statement: ast.ClassDef) -> ast.ClassDef:
        """What is run to define a class."""
        return statement

    def module(self, name: str) -> "Module":
        if name not in self._modules:
            if (file := self.file_of(name)) is None:
                raise MissingError(f"it has no module {name}")
            self._modules[name] = Module(self, name, file)
        return self._modules[name]


class Module(dict[str, Any]):
    """These are the globals of one file."""

    def __init__(self, excerpt: Excerpt, name: str, file: Path) -> None:
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        super().__init__(__name__=name, __file__=str(file), __package__=package)
        self["__builtins__"] = vars(builtins) | {"__import__": self._import_in_function}
        self._excerpt = excerpt
        self.statements: dict[str, ast.stmt] = {}
        self.body = ast.parse(file.read_bytes(), file).body
        for statement in self.body:
            self.statements |= _bindings(statement)

    def __missing__(self, name: str) -> Any:
        statement = self.statements.get(name)
        if statement and name in self._excerpt.stand_ins:
            self[name] = self._excerpt.stand_ins[name]
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            self._import(name, statement)
        elif isinstance(statement, ast.ClassDef):
            self.run(self._excerpt.class_statement(self, statement))
        elif statement:
            self.run(statement)
            if _is_jit(statement):
                self.define_all_in(statement)
        if name not in self:
            raise KeyError(name)  # then Python looks among the builtins
        return self[name]

    def _import(self, name: str, statement: ast.Import | ast.ImportFrom) -> None:
        alias = statement.names[0]
        source = alias.name
        if isinstance(statement, ast.ImportFrom):
            source = "." * statement.level + (statement.module or "")
            source = resolve_name(source, self["__package__"])
        package = source.partition(".")[0]
        if package in IMPORTABLE:
            self.run(statement)
        elif package == self["__name__"].partition(".")[0] and isinstance(
            statement, ast.ImportFrom
        ):
            with suppress(KeyError):
                self[name] = self._excerpt.module(source)[alias.name]
        if name not in self:
            raise MissingError(f"it needs {name} from {source}")

    def _import_in_function(
        self, name: str, scope: Any = None, _: Any = None, members: Any = (), level: int = 0
    ) -> Any:
        """What a function imports from its own package is excerpted too."""
        source = resolve_name("." * level + name, self["__package__"])
        if source.partition(".")[0] != self["__name__"].partition(".")[0]:
            return builtins.__import__(name, scope, None, members, level)
        try:
            module = self._excerpt.module(source)
            return SimpleNamespace(**{member: module[member] for member in members or ()})
        except (KeyError, MissingError) as error:
            raise ImportError(f"{source}: {error}") from None

    def run(self, statement: ast.stmt) -> None:
        flags = __future__.annotations.compiler_flag  # so that annotations need nothing
        exec(compile(ast.Module([statement], []), self["__file__"], "exec", flags), self)

    def define_all_in(self, code: ast.AST) -> None:
        """Define names ahead for a kernel or a class body, which read the globals directly."""
        for node in ast.walk(code):
            if isinstance(node, ast.Name):
                with suppress(KeyError, MissingError):
                    self[node.id]


def _is_jit(statement: ast.stmt) -> bool:
    return any("triton.jit" in ast.unparse(d) for d in getattr(statement, "decorator_list", ()))


def _bindings(statement: ast.stmt) -> dict[str, ast.stmt]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name: statement}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {target.id: statement for target in targets if isinstance(target, ast.Name)}
    found: dict[str, ast.stmt] = {}
    for node in ast.walk(statement):  # an import may be under `try` or `if`
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                alone = copy.copy(node)
                alone.names = [alias]
                found.setdefault(alias.asname or alias.name.partition(".")[0], alone)
    return found
