"""An `Activation` holds all that is known of one. `kernels/activations.py` defines them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tilewright._core.launch import Function

# It takes the `torch` module and a tensor, since compile workers must not import torch.
TorchForm = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Slope:
    kernel: Function  # gives the activation and its derivative
    pytorch: Callable[[Any, Any, Any], Any]  # takes `torch`, a gradient and the activation's input


@dataclass(frozen=True)
class Activation:
    kernel: Function
    pytorch: TorchForm
    in_place: TorchForm | None = None  # which saves PyTorch's candidate an allocation
    is_smooth: bool = True  # it costs a transcendental, and a graph's is recognised by its formula
    is_last: bool = False  # it comes after the residual, and only a convolution takes it
    vendor: str | None = None  # "relu" or "gelu", if NVIDIA's epilogue of that name is the same
    slope: Slope | None = None  # without it, a gate's backward pass is PyTorch's


_defined: dict[str, Activation] = {}


def activation(pytorch: TorchForm, in_place: TorchForm | None = None, **traits: Any) -> Any:
    """This decorates a Triton function, whose name becomes a value of `activation=`."""

    def define(function: Any) -> Any:
        name, module = function.fn.__name__, function.fn.__module__
        _defined[name] = Activation(Function(f"{module}:{name}"), pytorch, in_place, **traits)
        return function

    return define


def slope_of(name: str, pytorch: Callable[[Any, Any, Any], Any]) -> Any:
    """This decorates a Triton function that gives the named activation and its derivative."""

    def define(function: Any) -> Any:
        kernel = Function(f"{function.fn.__module__}:{function.fn.__name__}")
        _defined[name] = replace(_defined[name], slope=Slope(kernel, pytorch))
        return function

    return define


def activations() -> dict[str, Activation]:
    import tilewright.ops._gemm.kernels.activations  # noqa: F401 (this imports Triton)

    return _defined


def activation_named(name: Any) -> Activation | None:
    return activations().get(name) if isinstance(name, str) else None


def early_activations() -> tuple[str, ...]:
    """These come before the residual, and every op with an `activation` takes them."""
    return tuple(name for name, found in activations().items() if not found.is_last)
