"""The reference sums a convolution in fp64, for the pixels and filters that are checked."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from tilewright.ops._conv.problem import Conv


def sums(
    conv: Conv, x: Tensor, weight: Tensor, images: slice, pixels: slice, filters: slice
) -> Tensor:
    """The sums are [images, pixels, filters]."""
    places = torch.arange(*pixels.indices(conv.pixels // len(x)), device=x.device)
    chosen = torch.arange(*filters.indices(conv.out.shape[1]), device=x.device)
    if conv.is_transposed:
        weight = weight.unflatten(0, (conv.groups, -1)).transpose(1, 2).flatten(0, 1)
    x, weight = x[images], weight[filters].flatten(2)
    total = x.new_zeros((len(x), len(places), len(chosen)), dtype=torch.float64)
    for tap, inputs in enumerate(tap_inputs(conv, x, places)):
        factors = weight[:, :, tap].double()
        if conv.groups == 1:
            total += inputs @ factors.T
        else:
            by_group = inputs.unflatten(2, (conv.groups, -1))[:, :, chosen // conv.group_filters]
            total += torch.einsum("npfc,fc->npf", by_group, factors)
    return total


def tap_inputs(conv: Conv, x: Tensor, places: Tensor) -> Iterator[Tensor]:
    """Yield what each tap reads for these output pixels, as [images, pixels, channels]."""
    coordinates, x = torch.unravel_index(places, conv.out.sides), x.movedim(1, -1)
    sources = []
    for axis, coordinate in enumerate(coordinates):
        stride, padding, size = conv.stride[axis], conv.padding[axis], conv.x.sides[axis]
        taps = torch.arange(conv.weight.sides[axis], device=x.device)[:, None]
        shift = taps * conv.dilation[axis] - padding
        if conv.is_transposed:
            source = ((coordinate - shift) // stride).where((coordinate - shift) % stride == 0, -1)
        else:
            source = coordinate * stride + shift
        sources.append((source.clamp(0, size - 1), (source >= 0) & (source < size)))
    for tap in product(*map(range, conv.weight.sides)):
        at, inside = zip(
            *((s[t], real[t]) for t, (s, real) in zip(tap, sources, strict=True)), strict=True
        )
        yield x[(slice(None), *at)].double() * torch.stack(inside).all(0)[:, None]
