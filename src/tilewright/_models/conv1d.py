"""GPT-2's linear layer is a class of transformers', with a weight of [K, N]."""

from torch import Tensor
from transformers import pytorch_utils

from tilewright import ops


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    is_converted = True

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight.T, self.bias)
