"""The classes that `convert` gives to PyTorch's convolution layers."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from tilewright._torch.machinery import is_for_pytorch
from tilewright.ops._conv.functions import convolution


class _Ordinary:
    """A trace sees PyTorch's own convolution, into which the backend can fold a batch norm."""

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if self.padding_mode != "zeros" or is_compiling() or is_for_pytorch(input):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        knobs = (self.stride, self.padding, self.dilation, self.groups)
        return convolution(input, weight, bias, *knobs)


class _Transposed:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
        if output_size is not None or is_compiling() or is_for_pytorch(input):
            return super().forward(input, output_size)  # type: ignore[misc]
        knobs = (self.stride, self.padding, self.dilation, self.groups)
        return convolution(
            input, self.weight, self.bias, *knobs, output_padding=self.output_padding
        )


class Conv1d(_Ordinary, nn.Conv1d):
    pass


class Conv2d(_Ordinary, nn.Conv2d):
    pass


class Conv3d(_Ordinary, nn.Conv3d):
    pass


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    pass


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    pass


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    pass


CONVERTED: dict[type, type[nn.Module]] = {
    kind.__bases__[1]: kind
    for kind in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
