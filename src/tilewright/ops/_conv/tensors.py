"""Lays out and describes a convolution's tensors, whatever their number of dimensions."""

from typing import Any

import torch
from torch import Tensor

from tilewright._torch.tensors import memory_format_of
from tilewright._tuner.task import Route
from tilewright.ops._conv.problem import Images, dense_strides
from tilewright.ops._framework.tensors import random_like, view_of

LINES = 3  # the rank of [N, C, L], for which PyTorch has no channels-last format


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last_3d if rank == 5 else torch.channels_last


def is_channels_last(tensor: Tensor) -> bool:
    """Follow PyTorch's rule, by which lines never are."""
    return memory_format_of(tensor) is not torch.contiguous_format


def laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    if tensor.dim() == LINES and channels_last:
        return tensor.mT.contiguous().mT
    return tensor.contiguous(memory_format=memory_format(tensor.dim(), channels_last))


def empty(like: Tensor, shape: Any, channels_last: bool) -> Tensor:
    """Allocate images, whose sizes may be symbolic."""
    order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=like.dtype, device=like.device)


def by_channel(vector: Tensor, dimensions: int) -> Tensor:
    """Shape a vector so that it broadcasts over images of so many dimensions."""
    return vector[(slice(None), *[None] * dimensions)]


def describe(tensor: Tensor) -> Images:
    return view_of(Images, tensor.unsqueeze(2) if tensor.dim() == LINES else tensor)


def as_sides(option: tuple[int, ...], usual: int) -> tuple[int, ...]:
    """Give a line's option one for its height too."""
    return (usual, *option) if len(option) == 1 else option


def on_lines(route: Route) -> Route:
    """Have a route for images take lines. A bias, or a residual that broadcasts, stays as it is."""

    def run(*values: Any) -> Any:
        lifted = (t if t is None or t.dim() < 2 else t.unsqueeze(-2) for t in values)
        return route(*lifted).squeeze(2)

    return run


def sample_images(
    images: Images, channels_last: bool, where: torch.device, generator: torch.Generator
) -> Tensor:
    # PyTorch reads the memory format from the strides of axes that are one long too.
    usual = dense_strides(images.shape, channels_last)
    strides = [
        s if n > 1 else u for n, s, u in zip(images.shape, images.strides, usual, strict=True)
    ]
    return random_like(images, where, generator, strides)
