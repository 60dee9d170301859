"""This GEMM is as a user would write it, for measuring the decorator. It computes x @ weight.T."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Inductor's classic choices: BLOCK_M, BLOCK_N, BLOCK_K, stages and warps.
CLASSIC = (
    *((32, 32, 16, 1, 2), (32, 32, 128, 2, 4), (32, 64, 32, 5, 8), (64, 32, 32, 5, 8)),
    *((64, 32, 128, 5, 4), (64, 64, 16, 2, 4), (64, 64, 32, 2, 4), (64, 64, 64, 3, 8)),
    *((64, 64, 128, 5, 4), (64, 128, 32, 3, 4), (64, 128, 32, 4, 8), (64, 128, 64, 3, 4)),
    *((64, 128, 128, 4, 4), (128, 64, 32, 3, 4), (128, 64, 32, 4, 8), (128, 128, 32, 2, 8)),
    *((128, 128, 32, 3, 4), (128, 128, 64, 3, 4), (128, 128, 64, 5, 8)),
)
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_stages=stages, num_warps=warps)
    for m, n, k, stages, warps in CLASSIC
]
KEY = ["M", "N", "K"]


@triton.jit
def gemm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        right = tl.load(weight + cols * K + ks[:, None], (cols < N) & (ks[:, None] < K), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + cols, total, (rows < M) & (cols < N))


def arguments(m: int, n: int, k: int) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    x, weight, out = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((m, k), (n, k), (m, n))
    )
    return x, weight, out, m, n, k


def grid(values: dict[str, Any]) -> tuple[int, int]:
    return -(-values["M"] // values["BLOCK_M"]), -(-values["N"] // values["BLOCK_N"])
