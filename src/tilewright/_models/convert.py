"""`convert` has a model's linear layers call our ops, without `torch.compile`."""

from typing import Any, TypeVar, cast

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from tilewright import ops
from tilewright._core.counts import COUNTS
from tilewright._core.errors import ArgumentError
from tilewright._core.settings import raw_overrides
from tilewright.ops._matmul.shortcut import PASS, Shortcut

M = TypeVar("M", bound=nn.Module)

CONV1D = ("transformers.pytorch_utils", "Conv1D")


class Linear(nn.Linear):
    is_converted = True  # so the backend takes it for the plain layer, which it can fuse
    _shortcut = Shortcut(0)  # for a layer that a library builds from another's class

    def forward(self, input: Tensor) -> Tensor:
        """The usual case is written out here, as each further Python frame slows decoding."""
        own: Any = self._parameters  # a module's `__getattr__` would cost two
        if "weight" in own and "bias" in own:
            weight, bias = own["weight"], own["bias"]
        else:  # pruning, for one, makes a plain attribute of a parameter
            weight, bias = self.weight, self.bias
        if is_dynamo_compiling() or type(input) is not Tensor or is_grad_enabled():
            return ops.linear(input, weight, bias)
        shortcut = self._shortcut
        last = shortcut.last
        if (
            shortcut.place > PASS.place
            and last.table is PASS.table
            and PASS.overrides is raw_overrides()
            and input.numel() == last.elements
            and input.dtype is last.dtype
        ):
            PASS.place = shortcut.place
        elif found := shortcut.find(input, weight, bias):
            last = found
        else:
            return ops.linear(input, weight, bias)
        if not last.kernel:
            COUNTS.misses += last.is_miss
            return linear(input, weight, bias)
        result = last.kernel(input, weight, bias)
        return ops.linear(input, weight, bias) if result is None else result


def convert(model: M) -> M:
    """The model's linear layers now call `ops.linear`. It is changed in place, and returned.

    Each layer stays the same object with the same parameters, so hooks, state dicts and tied
    weights are as they were. A subclass of `nn.Linear` is left alone.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"convert needs a torch.nn.Module, not {type(model).__name__}")
    for place, module in enumerate(model.modules()):
        if type(module) is nn.Linear:
            module.__class__ = Linear
            cast(Linear, module)._shortcut = Shortcut(place)
        elif (type(module).__module__, type(module).__name__) == CONV1D:
            from tilewright._models.conv1d import Conv1D  # imports transformers

            module.__class__ = Conv1D
    return model
