"""`convert` has a model's linear layers call our ops, without `torch.compile`."""

from typing import Any, TypeVar

from torch import Tensor, nn

from tilewright import ops
from tilewright._core.errors import ArgumentError

M = TypeVar("M", bound=nn.Module)

CONV1D = ("transformers.pytorch_utils", "Conv1D")


class Linear(nn.Linear):
    is_converted = True  # so the backend takes it for the plain layer, which it can fuse

    def forward(self, input: Tensor) -> Tensor:
        own: Any = self._parameters  # a module's `__getattr__` would add a microsecond
        if "weight" in own and "bias" in own:
            return ops.linear(input, own["weight"], own["bias"])
        return ops.linear(input, self.weight, self.bias)  # pruning makes a plain attribute of one


def convert(model: M) -> M:
    """Make a model's linear layers call `ops.linear`. It is changed in place, and returned.

    Each layer stays the same object with the same parameters, so hooks, state dicts and tied
    weights are as they were. A subclass of `nn.Linear` is left alone.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"convert needs a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif (type(module).__module__, type(module).__name__) == CONV1D:
            from tilewright._models.conv1d import Conv1D  # imports transformers

            module.__class__ = Conv1D
    return model
