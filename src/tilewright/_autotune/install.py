"""`install` takes over Triton's own autotuner, and `uninstall` gives it back."""

import functools
from dataclasses import dataclass
from typing import Any


@dataclass
class _Installation:
    previous: Any
    ours: Any = None


_installed: _Installation | None = None


def install() -> None:
    """Every Triton autotuner in this process now tunes our way, whenever it was decorated."""
    global _installed
    from triton.runtime.autotuner import Autotuner

    if _installed:
        return
    installation = _installed = _Installation(Autotuner.run)
    launch: Any = None

    # Without the marks that a library has left on the previous `run` to say that it wrapped it.
    @functools.wraps(installation.previous, updated=())
    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        nonlocal launch
        if _installed is not installation:  # a library's wrapper still calls this function
            return installation.previous(self, *args, grid=grid, warmup=warmup, **kwargs)
        if launch is None:  # imports torch, which a program may be in the middle of doing
            launch = _launcher(installation)
        return launch(self, grid, warmup, args, kwargs)

    Autotuner.run = installation.ours = run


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


def _launcher(installation: _Installation) -> Any:
    import torch

    from tilewright._autotune.dispatch import launch

    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "cuda":
        return launch
    return lambda tuner, grid, warmup, args, kwargs: installation.previous(
        tuner, *args, grid=grid, warmup=warmup, **kwargs
    )
