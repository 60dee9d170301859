"""Tuned operations, with PyTorch's semantics."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from tilewright.ops._matmul.functions import addmm, bmm, linear, mm

__all__ = ["addmm", "bmm", "linear", "mm"]

_FOLDERS = dict.fromkeys(__all__, "_matmul")


# Loaded on first use: compile workers import the kernels below here, and torch would slow them.
def __getattr__(name: str) -> _typing.Any:
    if name not in _FOLDERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f"{__name__}.{_FOLDERS[name]}.functions")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
