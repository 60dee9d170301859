"""These operations have PyTorch's semantics, and tune themselves in their first call."""

import importlib as _importlib
import typing as _typing

from tilewright.ops._framework.registry import OPS as _OPS, register as _register

if _typing.TYPE_CHECKING:
    from tilewright.ops import grouped as grouped
    from tilewright.ops._attention.functions import attention as attention
    from tilewright.ops._conv.functions import (
        best_conv_layout as best_conv_layout,
        conv1d as conv1d,
        conv2d as conv2d,
        conv3d as conv3d,
        conv_transpose2d as conv_transpose2d,
    )
    from tilewright.ops._eight_bit.functions import int8_mm as int8_mm, scaled_mm as scaled_mm
    from tilewright.ops._fused.functions import gated_linear as gated_linear
    from tilewright.ops._grouped.functions import grouped_mm as grouped_mm
    from tilewright.ops._matmul.functions import (
        addmm as addmm,
        bmm as bmm,
        linear as linear,
        mm as mm,
    )
    from tilewright.ops._mixed.functions import mixed_mm as mixed_mm, pack_int4 as pack_int4

_register("tilewright.ops._matmul")
_register("tilewright.ops._fused")
_register("tilewright.ops._eight_bit")
_register("tilewright.ops._mixed")
_register("tilewright.ops._grouped")
_register("tilewright.ops._conv.weight_gradient")
_register("tilewright.ops._conv")
_register("tilewright.ops._attention")

_SPECS = {name: spec for spec in _OPS.values() for name in spec.functions}
globals()["__all__"] = sorted(_SPECS)  # a type checker takes the names from the imports above


# Loaded on first use: compile workers import the kernels below here, and torch would slow them.
def __getattr__(name: str) -> _typing.Any:
    if name == "grouped":
        return _importlib.import_module(f"{__name__}.grouped")
    if name not in _SPECS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = _SPECS[name].load(f".functions:{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(_SPECS)
