"""A program with a kernel of its own and a tuned op, to record and to run frozen."""

import torch
import triton
import triton.language as tl

import tilewright
from tilewright import ops


@tilewright.autotune(tilewright.space(BLOCK=[256, 1024], num_warps=[2, 4]), key=["count"])
@triton.jit
def square(x, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < count)
    tl.store(x + places, values * values, places < count)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = (torch.randn(rows, 64, device=device, dtype=torch.half) for rows in (16, 32))
y = ops.linear(x, weight, activation="relu")
square[lambda config: (triton.cdiv(y.numel(), config["BLOCK"]),)](y, y.numel())
print(y.float().mean().item())
