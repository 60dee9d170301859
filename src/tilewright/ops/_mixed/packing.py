"""These pack and unpack int4 weights. kernels/arguments.py describes the format."""

import torch
from torch import Tensor

from tilewright._core.columns import cdiv
from tilewright.ops._mixed.kernels.arguments import PLANES, RUN

PACKED = torch.int16


def packed_rows(depth: int) -> int:
    return (depth + RUN - 1) // RUN * (RUN // PLANES)


def pack(weights: Tensor) -> Tensor:
    depth, width = weights.shape
    padded = torch.nn.functional.pad(weights, (0, 0, 0, -depth % RUN))
    planes = padded.unflatten(0, (cdiv(depth, RUN), PLANES, RUN // PLANES)).unbind(1)
    words = weights.new_zeros(planes[0].shape, dtype=PACKED)
    for index, plane in enumerate(planes):
        words |= (plane & 15).to(PACKED) << 4 * index
    return words.view(packed_rows(depth), width)


def unpack(words: Tensor, depth: int) -> Tensor:
    runs = words.unflatten(0, (cdiv(depth, RUN), RUN // PLANES))
    planes = [(runs << 12 - 4 * index >> 12).to(torch.int8) for index in range(PLANES)]
    return torch.stack(planes, dim=1).flatten(0, 2)[:depth]
