"""These go from a tensor to its view, and from a view to a sample tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._core.problem import V, View, span_of
from tilewright._gpu.program import ELEMENT_NAMES, ELEMENT_TYPES

PIECE_ELEMENTS = 2**24  # fp8 values are drawn in a wider type, this many at a time


def view_of(kind: type[V], tensor: Tensor) -> V:
    return kind.of(ELEMENT_NAMES[tensor.dtype], tensor.shape, tensor.stride(), tensor.data_ptr())


def random_like(
    view: View, where: torch.device, generator: torch.Generator, strides: Sequence[int] = ()
) -> Tensor:
    """`strides` may fill in those that the view has left at 0, for axes that are one long."""
    offset = view.misalignment_bytes // view.item_bytes
    storage = torch.empty(offset + view.span, dtype=ELEMENT_TYPES[view.dtype], device=where)
    if not storage.is_floating_point():
        storage.random_(torch.iinfo(storage.dtype).min, None, generator=generator)
    elif view.item_bytes == 1:
        for piece in storage.split(PIECE_ELEMENTS):
            piece.copy_(torch.empty_like(piece, dtype=torch.half).normal_(generator=generator))
    else:
        storage.normal_(generator=generator)
    return storage.as_strided(view.shape, strides or view.strides, offset)


def memory_of(tensor: Tensor) -> Tensor:
    """The view runs from the first element to the last, so it can always be written."""
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))
