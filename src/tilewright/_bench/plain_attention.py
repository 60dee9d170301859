"""A flash attention kernel as a user would write it, for measuring exploring. It has no mask."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

KEY = ["LENGTH", "HEAD"]


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    LENGTH: tl.tensor,
    HEAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * LENGTH * HEAD + tl.arange(0, HEAD)[None, :]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    queries = tl.load(q + rows * HEAD + columns, rows < LENGTH, 0.0)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, HEAD), tl.float32)
    for start in range(0, LENGTH, BLOCK_N):
        others = start + tl.arange(0, BLOCK_N)
        places, is_inside = others[:, None] * HEAD + columns, others < LENGTH
        scores = tl.dot(queries, tl.load(k + places, is_inside[:, None], 0.0).T) * HEAD**-0.5
        scores = tl.where(is_inside[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + places, is_inside[:, None], 0.0)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        mass, peak = mass * fade + tl.sum(weights, 1), new_peak
    tl.store(out + rows * HEAD + columns, total / mass[:, None], rows < LENGTH)


def arguments(heads: int, length: int, head: int) -> tuple[Any, ...]:
    tensors: list[Tensor] = [
        torch.randn(heads, length, head, device="cuda", dtype=torch.bfloat16) for _ in range(4)
    ]
    return (*tensors, length, head)


def grid(values: dict[str, Any]) -> tuple[int, int]:
    return -(-values["LENGTH"] // values["BLOCK_M"]), len(values["q"])
