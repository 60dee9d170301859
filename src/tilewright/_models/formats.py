"""These read one layer's tensors, as each format saves them, into `Weights`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._core.columns import cdiv
from tilewright._core.errors import ArgumentError
from tilewright._models.schemes import Scheme
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

# A layer that has one of these is quantised.
MARKS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of its eight columns

Saved = Mapping[str, Tensor]


class Weights(NamedTuple):
    """The real weights are `(values - zero) * scale`, for the input's columns in this `order`."""

    values: Tensor  # [N, K] of signed int8, whatever their bits; or fp8
    scale: Tensor  # [N or 1, groups], or [blocks of N, blocks of K]
    zero: Tensor | None = None
    order: Tensor | None = None
    input_scale: Tensor | None = None


def read(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    reader = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq}.get(scheme.format, _by_rows)
    try:
        weights = reader(saved, scheme, n, k)
    except KeyError as error:
        raise ArgumentError(f"it has no tensor {error}") from None
    groups = cdiv(k, scheme.group or k)
    scales = [(cdiv(n, SCALE_BLOCK), groups)] if scheme.by_block else [(n, groups), (1, 1)]
    if weights.values.shape != (n, k) or weights.scale.shape not in scales:
        found = f"{list(weights.values.shape)} with scales of {list(weights.scale.shape)}"
        raise ArgumentError(
            f"it holds {found}, but its config gives {[n, k]} and {list(scales[0])}"
        )
    return weights


def joined(parts: Sequence[Weights], scheme: Scheme) -> Weights:
    """Layers that read one input become one."""
    first, *others = parts
    if scheme.by_block and any(len(part.values) % SCALE_BLOCK for part in parts[:-1]):
        raise ArgumentError(f"its width is no multiple of the blocks' {SCALE_BLOCK}")
    orders = [None if part.order is None else part.order.tolist() for part in parts]
    if any(order != orders[0] for order in orders):
        raise ArgumentError("its gate and up projections have different activation orders")

    def rows(part: Weights, tensor: Tensor) -> Tensor:
        return tensor if scheme.by_block else tensor.expand(len(part.values), -1)

    zeros = [rows(part, part.zero) for part in parts if part.zero is not None]
    input_scales = [part.input_scale for part in parts if part.input_scale is not None]
    return Weights(
        torch.cat([part.values for part in parts]) if others else first.values,
        torch.cat([rows(part, part.scale) for part in parts]),
        torch.cat(zeros) if zeros else None,
        first.order,
        torch.stack(input_scales).amax(0) if input_scales else None,
    )


def _awq(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    values, zero = (
        _fields(saved[name], 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return Weights(values, saved["scales"].T, zero)


def _gptq(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    words = saved["qzeros"]
    if scheme.format == "gptq":  # which takes one from every field, and lets it borrow
        words = words + (0x11111111 if scheme.bits == 4 else 0x01010101)
    values, zero = (_fields(packed, scheme.bits) for packed in (saved["qweight"].T, words))
    weights = Weights(values[:, :k], saved["scales"].T, zero[:, :n].T)
    return _in_group_order(weights, saved.get("g_idx"), scheme)


def _by_rows(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    """This is the layout of compressed-tensors and of fp8 checkpoints."""
    is_packed = "weight_packed" in saved
    values = _fields(saved["weight_packed"], scheme.bits)[:, :k] if is_packed else saved["weight"]
    if values.dtype is not (torch.float8_e4m3fn if scheme.is_float else torch.int8):
        raise ArgumentError(f"its weights have the type {values.dtype}, which is not its config's")
    scale = saved["weight_scale_inv" if "weight_scale_inv" in saved else "weight_scale"]
    if scale.dtype is torch.uint8:  # exponents alone
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.float() if scale.element_size() == 1 else scale
    scale = scale if scale.dim() == 2 else scale.view(-1, 1)
    zero = None if scheme.is_symmetric else saved["weight_zero_point"]
    if zero is not None and zero.dtype is torch.int32 and zero.dim() == 2:
        zero = _fields(zero.T, scheme.bits)[:, :n].T
    input_scale = None
    if scheme.activations and scheme.activations.is_static:
        name = "activation_scale" if "activation_scale" in saved else "input_scale"
        input_scale = saved[name].float().view(())
    zero = None if zero is None else zero.reshape(scale.shape)
    weights = Weights(values, scale, zero, None, input_scale)
    return _in_group_order(weights, saved.get("weight_g_idx"), scheme)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's int32 words hold unsigned fields, lowest first. They come back centred on 0."""
    if words.dtype is not torch.int32 or words.dim() != 2:
        raise ArgumentError(f"it is packed as {words.dtype} of {list(words.shape)}, not as int32")
    fields = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=2).flatten(1)
    return (fields - (1 << bits - 1)).view(torch.int8)


def _in_group_order(weights: Weights, groups: Tensor | None, scheme: Scheme) -> Weights:
    """With activation order, a group's columns lie anywhere. Sorted, they need no look-up."""
    if groups is None or scheme.group is None or bool((groups < 0).all()):
        return weights
    places = torch.arange(weights.values.shape[1], device=groups.device)
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, places // scheme.group):
        raise ArgumentError(f"its g_idx does not make groups of {scheme.group}")
    if torch.equal(order, places):
        return weights
    return weights._replace(values=weights.values[:, order], order=order.int())
