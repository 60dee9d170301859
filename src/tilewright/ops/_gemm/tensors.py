"""These go from a matrix to its operand, and from an operand to a sample matrix."""

import torch
from torch import Tensor

from tilewright._gpu.program import ELEMENT_NAMES
from tilewright.ops._framework.tensors import random_like
from tilewright.ops._gemm.problem import Operand


def describe(tensor: Tensor) -> Operand:
    """The tensor is a matrix, or a batch of them."""
    batch, rows, cols = (1, *tensor.shape)[-3:]
    between, row, col = (0, *tensor.stride())[-3:]
    name = ELEMENT_NAMES[tensor.dtype]
    return Operand.of(name, (batch, rows, cols), (between, row, col), tensor.data_ptr())


def sample_input(operand: Operand, where: torch.device, generator: torch.Generator) -> Tensor:
    # cuBLAS copies a matrix whose unused stride looks too short.
    _, rows, cols = operand.shape
    between, row, col = operand.strides
    if rows == 1:
        row = cols if col <= 1 else 1
    if cols == 1:
        col = rows if row == 1 and rows > 1 else 1
    return random_like(operand, where, generator, (between, row, col))
