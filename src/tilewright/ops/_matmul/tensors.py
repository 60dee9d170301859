"""From tensors to a problem, and from a problem to tensors."""

from math import nan

import torch
from torch import Tensor

from tilewright._gpu.program import ELEMENT_NAMES, ELEMENT_TYPES
from tilewright.ops._matmul.problem import Operand, span_of

PIECE_ELEMENTS = 2**24  # fp8 values are drawn in a wider type, this many at a time


def describe(tensor: Tensor) -> Operand:
    """Of a matrix, or a batch of them."""
    batch, rows, cols = (1, *tensor.shape)[-3:]
    between, row, col = (0, *tensor.stride())[-3:]
    name = ELEMENT_NAMES[tensor.dtype]
    return Operand.of(name, (batch, rows, cols), (between, row, col), tensor.data_ptr())


def stand_in(operand: Operand, where: torch.device, generator: torch.Generator | None) -> Tensor:
    """A tensor with this layout: random, or without a generator NaN where the type has that."""
    offset = operand.misalignment_bytes // operand.item_bytes
    storage = torch.empty(offset + operand.span, dtype=ELEMENT_TYPES[operand.dtype], device=where)
    if not storage.is_floating_point():
        storage.random_(
            torch.iinfo(storage.dtype).min, None, generator=generator or torch.Generator(where)
        )
    elif generator is None:
        storage.fill_(nan)
    elif operand.item_bytes == 1:
        for piece in storage.split(PIECE_ELEMENTS):
            piece.copy_(torch.empty_like(piece, dtype=torch.half).normal_(generator=generator))
    else:
        storage.normal_(generator=generator)
    # cuBLAS copies a matrix whose unused stride looks too short.
    _, rows, cols = operand.shape
    between, row, col = operand.strides
    if rows == 1:
        row = cols if col <= 1 else 1
    if cols == 1:
        col = rows if row == 1 and rows > 1 else 1
    return storage.as_strided(operand.shape, (between, row, col), offset)


def memory_of(tensor: Tensor) -> Tensor:
    """From its first element to its last, so that it can be written whatever its strides."""
    return tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))
