"""`install` takes over Triton's own autotuner, and `uninstall` gives it back."""

import functools
from dataclasses import dataclass
from typing import Any

from tilewright._core.patches import INSTALL

# What we read of an Autotuner.
FIELDS = ["fn", "arg_names", "configs", "keys", "cache", "cache_results", "prune_configs"]
FIELDS += ["early_config_prune", "perf_model", "configs_top_k", "reset_to_zero", "restore_value"]


@dataclass
class _Installation:
    previous: Any
    ours: Any = None


_installed: _Installation | None = None


def install() -> None:
    """Every Triton autotuner in this process now tunes our way, whenever it was decorated."""
    global _installed
    if not _installed:
        with INSTALL.guard():
            _installed = _take_over()


def _take_over() -> _Installation:
    from triton.runtime.autotuner import Autotuner

    installation = _Installation(Autotuner.run)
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
    return installation


def uninstall() -> None:
    """This undoes `install`. The winners chosen so far stay in each kernel's `.cache`."""
    global _installed
    if _installed:
        from triton.runtime.autotuner import Autotuner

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
