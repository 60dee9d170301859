"""An RMS norm as a user would write it, for measuring an exported file."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CONFIGS = [
    triton.Config({"BLOCK": block}, num_warps=warps)
    for block in (256, 512, 1024, 2048, 4096, 8192)
    for warps in (2, 4, 8, 16)
]
KEY = ["WIDTH"]
ROWS = 4096


@triton.jit
def norm(x: tl.tensor, out: tl.tensor, WIDTH: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0) * WIDTH
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + cols, cols < WIDTH, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + 1e-6)
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        tl.store(out + row + cols, tl.load(x + row + cols, cols < WIDTH) * scale, cols < WIDTH)


def arguments(width: int) -> tuple[Tensor, Tensor, int]:
    x = torch.randn(ROWS, width, device="cuda", dtype=torch.bfloat16)
    return x, torch.empty_like(x), width


def grid(values: dict[str, Any]) -> tuple[int]:
    return (ROWS,)
