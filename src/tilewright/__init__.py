"""tilewright tunes Triton GPU kernels, and has tuned products and convolutions built on that."""

import importlib as _importlib
import typing as _typing

from tilewright import ops
from tilewright._autotune.install import install, uninstall
from tilewright._compiler.registration import register as _register_backend
from tilewright._core.counts import stats
from tilewright._core.errors import ArgumentError, NoKernelError, NotTunedError
from tilewright._core.settings import settings

if _typing.TYPE_CHECKING:
    from tilewright import perf_model
    from tilewright._autotune.decorator import autotune
    from tilewright._autotune.function.tune import tune
    from tilewright._autotune.space import space
    from tilewright._compiler.layout import choose_layout
    from tilewright._decoding.decode import decode
    from tilewright._explain.explain import explain
    from tilewright._explain.summary import summary
    from tilewright._models.convert import convert
    from tilewright._models.loading import from_pretrained
    from tilewright._serving.warm_up import warm_up

__version__ = "0.2.0"
__all__ = [
    "ArgumentError",
    "NoKernelError",
    "NotTunedError",
    "autotune",
    "choose_layout",
    "convert",
    "decode",
    "explain",
    "from_pretrained",
    "install",
    "ops",
    "perf_model",
    "settings",
    "space",
    "stats",
    "summary",
    "tune",
    "uninstall",
    "warm_up",
]

# Loaded on first use, since they import torch and Triton.
_MODULES = {
    "autotune": "_autotune.decorator",
    "choose_layout": "_compiler.layout",
    "convert": "_models.convert",
    "decode": "_decoding.decode",
    "explain": "_explain.explain",
    "from_pretrained": "_models.loading",
    "space": "_autotune.space",
    "summary": "_explain.summary",
    "tune": "_autotune.function.tune",
    "warm_up": "_serving.warm_up",
}

_register_backend()


def __getattr__(name: str) -> _typing.Any:
    if name == "perf_model":
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
