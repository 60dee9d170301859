"""The reference sums a convolution in fp64, for the pixels and filters that are checked."""

import torch
from torch import Tensor

from tilewright.ops._conv.problem import Conv


def sums(
    conv: Conv, x: Tensor, weight: Tensor, images: slice, pixels: slice, filters: slice
) -> Tensor:
    """The sums are [images, pixels, filters]. Each filter must read all the channels, or one."""
    _, count, height, width = conv.out.shape
    places = torch.arange(*pixels.indices(height * width), device=x.device)
    chosen = torch.arange(*filters.indices(count), device=x.device)
    axes = zip((places // width, places % width), conv.stride, conv.padding, strict=True)
    corners = [place * stride - padding for place, stride, padding in axes]
    x = x[images].permute(0, 2, 3, 1)
    total = x.new_zeros((len(x), len(places), len(chosen)), dtype=torch.float64)
    across = corners[1][:, None] + conv.dilation[1] * torch.arange(weight.shape[3], device=x.device)
    for tap_y in range(weight.shape[2]):
        down = corners[0][:, None] + conv.dilation[0] * tap_y
        inside = (down >= 0) & (down < x.shape[1]) & (across >= 0) & (across < x.shape[2])
        line = x[:, down * inside, across * inside].double() * inside[:, :, None]
        taps = weight[filters, :, tap_y].double()
        if conv.groups == 1:
            total += torch.einsum("nptc,fct->npf", line, taps)
        else:
            total += (line[..., chosen // (count // conv.groups)] * taps[:, 0].T).sum(2)
    return total
