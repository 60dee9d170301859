"""Tuned operations, with PyTorch's semantics."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from tilewright.ops import grouped as grouped
    from tilewright.ops._conv.functions import best_conv_layout, conv2d, conv_transpose2d
    from tilewright.ops._eight_bit.functions import int8_mm, scaled_mm
    from tilewright.ops._grouped.functions import grouped_mm
    from tilewright.ops._matmul.functions import addmm, bmm, linear, mm
    from tilewright.ops._mixed.functions import mixed_mm, pack_int4

__all__ = [
    "addmm",
    "best_conv_layout",
    "bmm",
    "conv2d",
    "conv_transpose2d",
    "grouped_mm",
    "int8_mm",
    "linear",
    "mixed_mm",
    "mm",
    "pack_int4",
    "scaled_mm",
]

_FOLDERS = {
    **dict.fromkeys(("addmm", "bmm", "linear", "mm"), "_matmul"),
    **dict.fromkeys(("int8_mm", "scaled_mm"), "_eight_bit"),
    **dict.fromkeys(("mixed_mm", "pack_int4"), "_mixed"),
    "grouped_mm": "_grouped",
    **dict.fromkeys(("best_conv_layout", "conv2d", "conv_transpose2d"), "_conv"),
}


# Loaded on first use: compile workers import the kernels below here, and torch would slow them.
def __getattr__(name: str) -> _typing.Any:
    if name == "grouped":
        return _importlib.import_module(f"{__name__}.grouped")
    if name not in _FOLDERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f"{__name__}.{_FOLDERS[name]}.functions")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
