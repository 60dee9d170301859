"""From tensors to a problem, and from a problem to tensors."""

from math import nan

import torch
from torch import Tensor

from tilewright._gpu.program import DTYPE_NAMES, TORCH_DTYPES
from tilewright.ops._matmul.problem import Operand


def describe(tensor: Tensor) -> Operand:
    (batch, rows, cols), (between, row, col) = tensor.shape, tensor.stride()
    name = DTYPE_NAMES[tensor.dtype]
    return Operand.of(name, (batch, rows, cols), (between, row, col), tensor.data_ptr())


def stand_in(operand: Operand, where: torch.device, generator: torch.Generator | None) -> Tensor:
    """A tensor with this layout: random, or NaN without a generator."""
    offset = operand.misalignment_bytes // operand.item_bytes
    storage = torch.empty(offset + operand.span, dtype=TORCH_DTYPES[operand.dtype], device=where)
    if generator is None:
        storage.fill_(nan)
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
