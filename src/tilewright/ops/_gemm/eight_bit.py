"""This is an 8-bit product in PyTorch's ordinary operations, with scales to try it on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._torch.machinery import no_autocast
from tilewright.ops._framework.tensors import memory_of
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

INT8_DEVIATION = 74  # of uniform values
PROMOTED_TOLERANCE = 2**-8  # as a share of the sums' typical size


def widened(
    dtype: torch.dtype, by_block: bool, a: Tensor, b: Tensor, bias: Any, *rest: Any
) -> Tensor:
    """The wider type holds the inputs and their sums exactly, or as well as a kernel does."""
    scale_a, scale_b = rest[2:]
    with no_autocast():
        if by_block:
            return finished(_block_by_block(a, b, scale_a, scale_b), dtype, bias, None, None)
        if a.dtype is torch.int8:
            return finished((a.double() @ b.double()).long().int(), dtype, bias, scale_a, scale_b)
        return finished(a.float() @ b.float(), dtype, bias, scale_a, scale_b)


def _block_by_block(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """Sum over the blocks of K, so that only one block of the weights is ever widened."""
    sums = a.new_zeros(len(a), b.shape[1], dtype=torch.float32)
    by_column = scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, : b.shape[1]]
    for block, start in enumerate(range(0, len(b), SCALE_BLOCK)):
        places = slice(start, start + SCALE_BLOCK)
        product = a[:, places].float() @ b[places].float()
        sums = sums + product * scale_a[:, block, None] * by_column[block]
    return sums


def by_blocks(values: Tensor, scale: Tensor, block_rows: int) -> Tensor:
    rows, cols = (torch.arange(extent, device=values.device) for extent in values.shape)
    return values * scale[rows // block_rows][:, cols // SCALE_BLOCK]


def finished(sums: Tensor, dtype: torch.dtype, bias: Any, scale_a: Any, scale_b: Any) -> Tensor:
    if dtype is not torch.int32:
        sums = sums.float()
    if scale_a is not None:
        sums = sums * scale_a.reshape(scale_a.numel(), 1)
    if scale_b is not None:
        sums = sums * scale_b.reshape(1, scale_b.numel())
    return (sums if bias is None else sums + bias).to(dtype)


def draw_scales(samples: Mapping[str, Tensor], generator: torch.Generator) -> None:
    """Results near 1 keep fp16 in range, and make a missing bias show."""
    a = samples["a"]
    typical_sum = a.shape[-1] ** 0.5 * (INT8_DEVIATION**2 if a.dtype is torch.int8 else 1)
    scales = [samples[name] for name in ("scale_a", "scale_b") if name in samples]
    for scale in scales:
        size = typical_sum ** (-1 / len(scales))
        memory_of(scale).uniform_(size / 2, 3 * size / 2, generator=generator)
