"""A library of one kernel, which has one config so far."""

import torch
import triton
import triton.language as tl

import tilewright


@tilewright.autotune([triton.Config({"BLOCK": 256})], key=["width"], explore=True, max_trials=8)
@triton.jit
def rms_norm_kernel(x, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, columns < width, other=0.0)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + 1e-6)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + columns, columns < width)
        tl.store(out + row + columns, values * scale, columns < width)


def rms_norm(x):
    out = torch.empty_like(x)
    rms_norm_kernel[(len(x),)](x, out, x.shape[1])
    return out
