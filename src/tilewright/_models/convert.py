"""`convert` has a model's linear and convolution layers call our ops, without `torch.compile`."""

from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional

from tilewright import ops
from tilewright._core import ledger
from tilewright._core.errors import ArgumentError
from tilewright._models.convolutions import CONVERTED
from tilewright._torch.machinery import is_for_pytorch

M = TypeVar("M", bound=nn.Module)

CONV1D = ("transformers.pytorch_utils", "Conv1D")


class Linear(nn.Linear):
    is_converted = True  # so the backend takes it for the plain layer, which it can fuse

    def forward(self, input: Tensor) -> Tensor:
        if is_for_pytorch(input):
            return functional.linear(input, self.weight, self.bias)
        own: Any = self._parameters  # a module's `__getattr__` would add a microsecond
        if "weight" in own and "bias" in own:
            return ops.linear(input, own["weight"], own["bias"])
        return ops.linear(input, self.weight, self.bias)  # pruning makes a plain attribute of one


def convert(model: M) -> M:
    """Make a model's linear and convolution layers call our ops, in place, and return it.

    Each layer stays the same object with the same parameters, so hooks, state dicts and tied
    weights are as they were. A subclass of one of those layers is left alone.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"convert needs a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        kind = type(module)
        if kind is nn.Linear:
            _change_class(module, Linear)
        elif kind in CONVERTED:
            _change_class(module, CONVERTED[kind])
        elif (kind.__module__, kind.__name__) == CONV1D:
            from tilewright._models.conv1d import Conv1D  # imports transformers

            _change_class(module, Conv1D)
        elif isinstance(module, (nn.Linear, *CONVERTED)) and not kind.__module__.startswith(
            "tilewright."
        ):
            ledger.note(ledger.LEFT, f"a layer of class {kind.__name__}, as it is a subclass")
    return model


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """A wrapper, such as accelerate's hook, keeps the old `forward` as a method, and gets ours."""
    old_forward = type(module).forward
    ledger.note(ledger.REWRITTEN, f"{type(module).__name__} layers, converted")
    module.__class__ = kind
    for name, held in list(vars(module).items()):
        if (
            isinstance(held, MethodType)
            and held.__self__ is module
            and held.__func__ is old_forward
        ):
            vars(module)[name] = MethodType(kind.forward, module)
