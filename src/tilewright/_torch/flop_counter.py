"""`FlopCounterMode` has only a private registry for what our operators compute."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils import _python_dispatch

from tilewright._core.imports import after_import
from tilewright._core.patches import FLOP_FORMULAS

MODULE = "torch.utils.flop_counter"

_formulas: dict[Any, Callable[..., Any]] = {}


def register(packet: Any, formula: Callable[..., Any]) -> None:
    """`formula` takes the operator's arguments, and its result as `out_val`."""
    _formulas[packet] = formula
    if MODULE in sys.modules:
        _publish()


def update_active_counters() -> None:
    """A counter copies the formulas when it is made, which may be before an op is first loaded."""
    with FLOP_FORMULAS.guard():
        for mode in _python_dispatch._get_current_dispatch_mode_stack():
            counter = getattr(mode, "counter", None)
            if (known := getattr(counter, "flop_registry", None)) is not None:
                known.update(_formulas | known)


def _publish() -> None:
    with FLOP_FORMULAS.guard():
        sys.modules[MODULE].flop_registry.update(_formulas)


after_import(MODULE, _publish)  # it imports Triton, so it is left for whoever counts to import
