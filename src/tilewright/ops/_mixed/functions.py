"""These are the public functions for quantised weights."""

from typing import Any

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright._torch.machinery import is_watched
from tilewright.ops._framework.dispatch import define, run
from tilewright.ops._framework.operators import Arguments, are_traceable, define_operator
from tilewright.ops._mixed import packing
from tilewright.ops._mixed.call import FusedMixedCall, MixedCall
from tilewright.ops._mixed.vendor import Folded

FUSED = "_mixed"


def mixed_mm(
    a: Tensor,
    b: Tensor,
    scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    zero: Tensor | None = None,
    group_size: int | None = None,
) -> Tensor:
    """This computes `a @ ((b - zero) * scale) + bias` for fp16 or bf16 `a` of [..., K].

    `b` is int8 or fp8 of [K, N] with any strides, or what `pack_int4` made. `scale` has one
    element, or one for each column, or is [ceil(K / group_size), N]: `group_size` rows of `b` share
    a scale, and the last group may be short. It may be left out if the groups divide K and are a
    power of two. `zero` has the shape of `scale`, in the units of `b`. The result has `a`'s type.
    """
    return run(MixedCall, "mixed_mm", (group_size,), a, b, bias, zero, None, scale)


def pack_int4(b: Tensor) -> Tensor:
    """This packs int8 weights of [K, N] that hold -8 to 7, for `mixed_mm`.

    The result is an ordinary int16 tensor of [16 * ceil(K / 64), N], which can be saved and moved.
    """
    if not isinstance(b, Tensor):
        raise ArgumentError(f"pack_int4: `b` must be a tensor, not {type(b).__name__}")
    if b.dtype is not torch.int8 or b.dim() != 2:
        found = f"has dtype {b.dtype} and shape {list(b.shape)}"
        raise ArgumentError(f"pack_int4: `b` must be a matrix of dtype torch.int8, but {found}")
    if is_watched(b) and are_traceable(b):
        return torch.ops.tilewright.pack_int4(b)
    if b.numel() and not b.is_meta:
        least, most = map(int, b.aminmax())
        if least < -8 or most > 7:
            raise ArgumentError(f"pack_int4: `b` must hold -8 to 7, but holds {least} to {most}")
    return packing.pack(b)


def _mixed(a: Tensor, b: Tensor, scale: Tensor | None = None, **others: Any) -> list[Tensor]:
    """Run `mixed_mm` with a gate, a residual or parts of norms folded in, for the backend."""
    call = FusedMixedCall.of(FUSED, Folded()._asdict() | others | {"a": a, "b": b, "scale": scale})
    results = run(FusedMixedCall, FUSED, (*call.options.values(),), *call.values)
    return list(results) if isinstance(results, tuple) else [results]


def _empty_packing(arguments: Arguments) -> Tensor:
    b: Tensor = arguments["b"]
    return b.new_empty((packing.packed_rows(b.shape[0]), b.shape[1]), dtype=packing.PACKED)


define(MixedCall, mixed_mm)
define(FusedMixedCall, _mixed)
define_operator("pack_int4(Tensor b) -> Tensor", pack_int4, _empty_packing)
