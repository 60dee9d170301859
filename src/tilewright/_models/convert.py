"""`convert` has a model's linear layers call our ops, without `torch.compile`."""

from typing import TypeVar, cast

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright import ops
from tilewright._core.errors import ArgumentError
from tilewright._torch.tensors import weight_and_bias
from tilewright.ops._matmul.shortcut import Shortcut

M = TypeVar("M", bound=nn.Module)

CONV1D = ("transformers.pytorch_utils", "Conv1D")


class Linear(nn.Linear):
    is_converted = True  # so the backend takes it for the plain layer, which it can fuse
    _shortcut = Shortcut(0)  # for a layer that a library builds from another's class

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        result = None if is_dynamo_compiling() else self._shortcut.run(input, weight, bias)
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
