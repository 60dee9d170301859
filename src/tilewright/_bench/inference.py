"""The 8-bit, weight-only and grouped products race PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from random import Random
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright._bench.kernels import Row, against_torch, shapes
from tilewright._core.settings import settings
from tilewright._explain.explain import explain
from tilewright._gpu.probe import probe_gpu
from tilewright._gpu.race import race
from tilewright._gpu.timer import Run
from tilewright._torch import kernels as torch_kernels

INT4_GROUP = 128
INNER_K_TILES = 8  # of PyTorch's own int4 format


def fp8(where: torch.device, fast_accum: bool) -> Iterator[Row]:
    for m, n, k in shapes("eight_bit"):
        a, b = (randn(where, size, k).to(torch.float8_e4m3fn) for size in (m, n))
        scales = [torch.rand(shape, device=where) + 0.5 for shape in ((m, 1), (1, n))]
        args = (a, b.T, scales[0], scales[1])
        theirs = partial(
            torch_kernels.scaled_mm, *args, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
        )
        row = compare(f"{m}x{n}x{k}", theirs, ops.scaled_mm, *args, fast_accum=fast_accum)
        exact = (a.double() * scales[0]) @ (b.T.double() * scales[1])
        with settings(backends="triton"):
            error = (ops.scaled_mm(*args, fast_accum=fast_accum) - exact).norm()
        yield row | {"error_over_torch": float(error / (theirs() - exact).norm())}


def int8(where: torch.device) -> Iterator[Row]:
    for m, n, k in shapes("eight_bit"):
        a, b = integers(where, m, k), integers(where, n, k).T
        yield compare(f"{m}x{n}x{k}", partial(torch_kernels.int_mm, a, b), ops.int8_mm, a, b)


def weight_only(where: torch.device, weights: str) -> Iterator[Row]:
    """`weights` is "int4", or the layout of int8 ones: "nt" or "nn". cuBLAS multiplies in bf16."""
    for m, n, k in shapes("weight_only"):
        a, scale = randn(where, m, k), randn(where, n)
        b = integers(where, n, k).T if weights == "nt" else integers(where, k, n)
        if weights == "int4":
            b, scale = ops.pack_int4(b >> 4), randn(where, k // INT4_GROUP, n)
        cublas = partial(torch.mm, a, randn(where, n, k).T)
        row = compare(f"{m}x{n}x{k}", cublas, ops.mixed_mm, a, b, scale)
        rate = (b.nbytes + scale.nbytes + a.nbytes) * row["triton_speed"] / row["torch_us"]
        row["bandwidth_percent"] = 100 * rate / probe_gpu(where.index).dram_bytes_per_us
        if weights == "int4":
            times = race({"cublas": cublas, "int4": _torch_int4(a, n)}, where)
            row["torch_int4_speed"] = times["cublas"] / times["int4"]
        yield row


def grouped(where: torch.device, along_k: bool, is_skewed: bool) -> Iterator[Row]:
    for groups, mean_rows, n, k in shapes("grouped"):
        rows = groups * mean_rows
        x, offs = randn(where, rows, k), offsets(groups, rows, is_skewed).to(where)
        args = (randn(where, rows, n).T, x) if along_k else (x, randn(where, groups, n, k).mT)
        theirs = partial(torch_kernels.grouped_mm, *args, offs)
        yield compare(f"{groups} of {mean_rows}x{n}x{k}", theirs, ops.grouped_mm, *args, offs)


def offsets(groups: int, rows: int, is_skewed: bool) -> Tensor:
    """Skewed, the n-th largest group has 1/n of the largest's rows."""
    shares = [1 / rank if is_skewed else 1 for rank in range(1, groups + 1)]
    Random(0).shuffle(shares)
    ends = [round(rows * total / sum(shares)) for total in accumulate(shares)]
    return torch.tensor(ends, dtype=torch.int32)


def compare(shape: str, theirs: Run, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Row:
    speeds = against_torch(theirs, partial(op, *args, **kwargs), args[0].device)
    with settings(backends="triton"):
        return {"shape": shape, **speeds, "kernel": explain(op, *args, **kwargs).choice.name}


def _torch_int4(a: Tensor, n: int) -> Run:
    k = a.shape[1]
    nibbles = integers(a.device, n, k // 2).view(torch.uint8)
    packed = torch_kernels.pack_int4(nibbles, INNER_K_TILES)
    scales_and_zeros = randn(a.device, k // INT4_GROUP, n, 2)
    return partial(torch_kernels.int4_mm, a, packed, INT4_GROUP, scales_and_zeros)


def randn(where: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=where)


def integers(where: torch.device, *shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=where)
