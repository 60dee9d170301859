"""GPT-2's linear layer is a class of transformers', with a weight of [K, N]."""

from torch import Tensor
from transformers import pytorch_utils

from tilewright import ops
from tilewright._torch.machinery import is_for_pytorch


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    is_converted = True

    def forward(self, x: Tensor) -> Tensor:
        if is_for_pytorch(x):
            return super().forward(x)  # type: ignore[no-any-return]
        return ops.linear(x, self.weight.T, self.bias)
