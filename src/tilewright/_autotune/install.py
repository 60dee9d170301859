"""`install` takes over Triton's own autotuner, and `uninstall` gives it back."""

import functools
import sys
from dataclasses import dataclass
from types import MethodType
from typing import Any

from tilewright._core.patches import INSTALL
from tilewright._core.settings import explores

# What we read of an Autotuner.
FIELDS = ["fn", "arg_names", "configs", "keys", "cache", "cache_results", "prune_configs"]
FIELDS += ["early_config_prune", "perf_model", "configs_top_k", "reset_to_zero", "restore_value"]


@dataclass
class _Installation:
    previous: Any
    previous_getitem: Any
    ours: Any = None
    our_getitem: Any = None


_installed: _Installation | None = None


def install() -> None:
    """Every Triton autotuner in this process now tunes our way, whenever it was decorated."""
    global _installed
    if not _installed:
        with INSTALL.guard():
            _installed = _take_over()


def _take_over() -> _Installation:
    from triton.runtime import KernelInterface
    from triton.runtime.autotuner import Autotuner

    installation = _Installation(Autotuner.run, KernelInterface.__getitem__)
    launch: Any = None

    # Without the marks that a library has left on the previous `run` to say that it wrapped it.
    @functools.wraps(installation.previous, updated=())
    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        nonlocal launch
        if _installed is not installation:  # a library's wrapper still calls this function
            return installation.previous(self, *args, grid=grid, warmup=warmup, **kwargs)
        if launch is None:  # imports torch, which a program may be in the middle of doing
            launch = _launcher(installation, self)
        return launch(self, grid, warmup, args, kwargs)

    Autotuner.run = installation.ours = run
    KernelInterface.__getitem__ = installation.our_getitem = _exploring_getitem(installation)
    return installation


def _exploring_getitem(installation: _Installation) -> Any:
    """Make the `kernel[grid]` that, under the setting, explores kernels that have no autotuner."""
    from triton.runtime import JITFunction

    previous = installation.previous_getitem

    @functools.wraps(previous, updated=())
    def getitem(self: Any, grid: Any) -> Any:
        # Dynamo has its own way with a JITFunction, but traces this for a wrapper around one.
        is_traced = type(self) is not JITFunction and _is_traced()
        if is_traced or not explores() or _installed is not installation:
            return previous(self, grid)
        launch: Any
        owner, launch = getattr(self, "_tilewright_launch", (None, None))
        if owner != id(self):  # a copy of a kernel has the original's attributes
            from tilewright._autotune.explore.bare import launcher  # imports torch

            self._tilewright_launch = id(self), (launch := launcher(self))
        return MethodType(launch, grid)

    return getitem


def _is_traced() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def uninstall() -> None:
    """This undoes `install`. The winners chosen so far stay in each kernel's `.cache`."""
    global _installed
    if _installed:
        from triton.runtime import KernelInterface
        from triton.runtime.autotuner import Autotuner

        if KernelInterface.__getitem__ is _installed.our_getitem:
            KernelInterface.__getitem__ = _installed.previous_getitem
        if Autotuner.run is _installed.ours:
            Autotuner.run = _installed.previous
        _installed = None


def is_installed() -> bool:
    return _installed is not None


def _launcher(installation: _Installation, first: Any) -> Any:
    import torch

    accelerator = torch.accelerator.current_accelerator()
    with INSTALL.guard():
        from tilewright._autotune.dispatch import launch

        for name in FIELDS:
            getattr(first, name)
        if accelerator is None or accelerator.type == "cuda":
            return launch
    return lambda tuner, grid, warmup, args, kwargs: installation.previous(
        tuner, *args, grid=grid, warmup=warmup, **kwargs
    )
