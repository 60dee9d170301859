"""The products of quantised checkpoints race the best kernels for them: DeepGEMM's and Humming's.

Each peer gets its operands in the form that it is fastest with, prepared ahead of the race.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright._bench.fresh import largest_error, require
from tilewright._bench.inference import INT4_GROUP, integers, offsets, randn
from tilewright._bench.kernels import Row, shapes
from tilewright._core.columns import cdiv
from tilewright._core.settings import settings
from tilewright._explain.explain import explain
from tilewright._gpu.race import race
from tilewright._gpu.timer import Run
from tilewright._torch import kernels as torch_kernels
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

INT4_ROWS = (1, 16, 64, 128, 256)

Scaled = tuple[Tensor, Tensor]


def block_fp8(where: torch.device) -> Iterator[Row]:
    deep_gemm = _deep_gemm()
    for m, n, k in shapes("block_fp8"):
        a, b, out = _activations(where, m, k), _weights(where, n, k), randn(where, m, n)
        args = (a[0], b[0].T, a[1], b[1].T)
        peers: dict[str, Run] = {
            "deep_gemm": partial(deep_gemm.fp8_gemm_nt, a, b, out, compiled_dims="nk"),
            "torch": partial(torch_kernels.scaled_mm, *args, out_dtype=torch.bfloat16),
        }
        row, result = _against(peers, ops.scaled_mm, *args)
        yield {"shape": f"{m}x{n}x{k}", **row, "difference": _difference(result, out)}


def block_fp8_experts(where: torch.device) -> Iterator[Row]:
    """The routing is even. DeepGEMM has a kernel for aligned groups, and one for short ones."""
    deep_gemm = _deep_gemm()
    for groups, rows, n, k in shapes("grouped"):
        (a, scale_a), b = _activations(where, groups * rows, k), _weights(where, groups, n, k)
        offs = offsets(groups, len(a), False).to(where)
        room = rows + -rows % deep_gemm.get_mk_alignment_for_contiguous_layout()
        out = randn(where, groups, room, n)
        if room > rows:  # it stores whole tiles, so each group needs room for them
            values, scales = (_spread(tensor, groups, room) for tensor in (a, scale_a))
            given = (values, scales.mT.contiguous().mT), b, out, torch.full_like(offs, rows)
            theirs = partial(deep_gemm.fp8_m_grouped_gemm_nt_masked, *given, rows)
        else:
            owners = torch.arange(len(a), dtype=torch.int32, device=where) // rows
            theirs = partial(
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (a, scale_a), b, out.view(-1, n), owners
            )
        wide = partial(ops.grouped_mm, a.bfloat16(), b[0].bfloat16().mT, offs)
        peers: dict[str, Run] = {"deep_gemm": theirs, "our_bf16": wide}
        row, result = _against(
            peers, ops.grouped_mm, a, b[0].mT, offs, scale_a=scale_a, scale_b=b[1].mT
        )
        yield {
            "shape": f"{groups} of {rows}x{n}x{k}",
            **row,
            "difference": _difference(result, out[:, :rows].flatten(0, 1)),
        }


def zero_points(where: torch.device) -> Iterator[Row]:
    require("humming", "humming-kernels")
    layer_type = import_module("humming.layer").HummingLayer
    scheme = {"dtype": "uint4", "group_size": INT4_GROUP, "has_zero_point": True}
    for n, k in dict.fromkeys(sizes[1:] for sizes in shapes("weight_only")):
        weight, groups = randn(where, n, k), k // INT4_GROUP
        layer = layer_type(n, k, dict(scheme), torch_dtype=weight.dtype).to(where)
        layer.load_from_unquantized(weight)
        layer.transform()
        packed, zero = ops.pack_int4(integers(where, k, n) >> 4), integers(where, groups, n) >> 4
        for m in INT4_ROWS:
            a, scale = randn(where, m, k), randn(where, groups, n)
            peers: dict[str, Run] = {
                "humming": partial(layer, a),
                "cublas": partial(torch.mm, a, weight.T),
            }
            row, _ = _against(peers, ops.mixed_mm, a, packed, scale, zero=zero)
            yield {"shape": f"{m}x{n}x{k}", **row}


def _against(
    peers: dict[str, Run], op: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> tuple[Row, Tensor]:
    """Our kernels alone meet each peer in a race of two. Our result comes with the figures."""
    ours, row = partial(op, *args, **kwargs), Row()
    with settings(backends="triton"):
        for name, peer in peers.items():
            peers_us, ours_us = race({name: peer, "ours": ours}, args[0].device).values()
            row |= {"tilewright_us": ours_us, f"over_{name}_speed": peers_us / ours_us}
        return row | {"kernel": explain(op, *args, **kwargs).choice.name}, ours()


def _spread(rows: Tensor, groups: int, room: int) -> Tensor:
    spread = rows.new_zeros(groups, room, rows.shape[1])
    spread[:, : len(rows) // groups] = rows.unflatten(0, (groups, -1))
    return spread


def _difference(ours: Tensor, theirs: Tensor) -> str:
    return f"{largest_error([ours.float()], [theirs.float()]):.1e}"


def _deep_gemm() -> Any:
    require("deep_gemm", "sgl-deep-gemm")
    return import_module("deep_gemm")


def _activations(where: torch.device, m: int, k: int) -> Scaled:
    """The peers take these scales only as columns."""
    scales = torch.rand(cdiv(k, SCALE_BLOCK), m, device=where) + 0.5
    return randn(where, m, k).to(torch.float8_e4m3fn), scales.T


def _weights(where: torch.device, *shape: int) -> Scaled:
    blocks = (cdiv(size, SCALE_BLOCK) for size in shape[-2:])
    scales = torch.rand(*shape[:-2], *blocks, device=where) + 0.5
    return randn(where, *shape).to(torch.float8_e4m3fn), scales
