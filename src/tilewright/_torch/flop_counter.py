"""`FlopCounterMode` has only a private registry for what our operators compute."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tilewright._core.imports import after_import

MODULE = "torch.utils.flop_counter"

_formulas: dict[Any, Callable[..., Any]] = {}


def register(packet: Any, formula: Callable[..., Any]) -> None:
    """`formula` takes the operator's arguments, and its result as `out_val`."""
    _formulas[packet] = formula
    if MODULE in sys.modules:
        _publish()


def update_active_counters() -> None:
    """A counter copies the formulas when it is made, which may be before an op is first loaded."""
    for mode in _get_current_dispatch_mode_stack():
        if (known := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            known.update(_formulas | known)


def _publish() -> None:
    sys.modules[MODULE].flop_registry.update(_formulas)


after_import(MODULE, _publish)  # it imports Triton, so it is left for whoever counts to import
