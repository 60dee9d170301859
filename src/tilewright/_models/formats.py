"""Says which tensors each format saves for a layer, and reads them into `Weights`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._core.columns import cdiv
from tilewright._core.errors import ArgumentError
from tilewright._models.schemes import Scheme
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of its eight columns

# Types go by their names in a safetensors file.
FLOATS = ("F16", "BF16", "F32", "F64")
INDICES = ("I32", "I64")
EXPONENTS = ("F8_E8M0", "U8")
ONE_ELEMENT = ((), (1,), (1, 1))

# fp8 checkpoints have several names for each scale.
FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
FP8_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")

Saved = Mapping[str, Tensor]
Shape = tuple[int, ...]


class Header(NamedTuple):
    """What a file says of a tensor, ahead of its data."""

    dtype: str
    shape: Shape


class Expected(NamedTuple):
    """A tensor of a format, which is saved under one of `names`."""

    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: Sequence[Shape]
    is_required: bool = True


class Weights(NamedTuple):
    """The real weights are `(values - zero) * scale`, for the input's columns in this `order`."""

    values: Tensor  # [N, K] of signed int8, whatever their bits; or fp8
    scale: Tensor  # [N or 1, groups], or [blocks of N, blocks of K]
    zero: Tensor | None = None
    order: Tensor | None = None
    input_scale: Tensor | None = None


def check(headers: Mapping[str, Header], scheme: Scheme, n: int, k: int) -> None:
    """Refuse a layer of [n, k] unless its tensors are exactly those of its scheme."""
    left = dict(headers)
    for names, dtypes, shapes, is_required in _expected(scheme, n, k):
        name = next((name for name in names if name in left), None)
        if name is None:
            if is_required:
                found = ", ".join(sorted(headers))
                raise ArgumentError(f"it has no `{names[0]}`, which {scheme} needs, but {found}")
            continue
        dtype, shape = left.pop(name)
        if dtype not in dtypes:
            raise ArgumentError(f"its `{name}` is {dtype}, but its config gives {dtypes[0]}")
        if shape not in shapes:
            found = f"`{name}` of {list(shape)}"
            raise ArgumentError(f"it holds {found}, but its config gives {list(shapes[0])}")
    if left:
        raise ArgumentError(f"its `{min(left)}` is no tensor of {scheme}")


def read(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    """Unpack a layer that `check` has accepted."""
    reader = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq}.get(scheme.format, _by_rows)
    return reader(saved, scheme, n, k)


def joined(parts: Sequence[Weights], scheme: Scheme) -> Weights:
    """Make one layer of layers that read one input."""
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


def dequantised(weights: Weights, scheme: Scheme) -> Tensor:
    """Compute the real weights, as [N, K] in fp32."""
    n, k = weights.values.shape

    def for_each_weight(table: Tensor) -> Tensor:
        table = table.float().repeat_interleave(scheme.block_rows or 1, 0)[:n]
        return table.repeat_interleave(scheme.group or 1, 1)[:, :k]

    result = weights.values.float()
    if weights.zero is not None:
        result -= for_each_weight(weights.zero)
    result *= for_each_weight(weights.scale)
    return result if weights.order is None else result[:, weights.order.argsort()]


def _expected(scheme: Scheme, n: int, k: int) -> list[Expected]:
    groups, per_word = cdiv(k, scheme.group or k), 32 // scheme.bits
    if scheme.format not in ("awq", "gptq", "gptq_v2"):
        return _expected_by_rows(scheme, n, k)
    shared = [
        Expected(("qzeros",), ("I32",), [(groups, cdiv(n, per_word))]),
        Expected(("scales",), FLOATS, [(groups, n)]),
    ]
    if scheme.format == "awq":
        return [Expected(("qweight",), ("I32",), [(k, cdiv(n, per_word))]), *shared]
    order = Expected(("g_idx",), INDICES, [(k,)], scheme.has_activation_order and groups > 1)
    return [Expected(("qweight",), ("I32",), [(cdiv(k, per_word), n)]), *shared, order]


def _expected_by_rows(scheme: Scheme, n: int, k: int) -> list[Expected]:
    """This is the layout of compressed-tensors and of fp8 checkpoints."""
    groups, per_word = cdiv(k, scheme.group or k), 32 // scheme.bits
    element, how = "F8_E4M3" if scheme.is_float else "I8", scheme.activations
    scales: list[Shape] = [(cdiv(n, scheme.block_rows or 1), groups)]
    if scheme.span == "tensor":
        scales = [*ONE_ELEMENT]
    if scheme.span == "channel" or (scheme.span == "tensor" and scheme.format == "fp8"):
        scales += [(n, 1), (n,)]  # an fp8 config does not tell the two apart
    weight = Expected(("weight",), (element,), [(n, k)])
    if scheme.format == "fp8":
        has_exponents = how is not None and how.has_power_of_two_scales
        found = [weight, Expected(FP8_SCALES, FLOATS + EXPONENTS * has_exponents, scales)]
        if how and how.is_static:
            found.append(Expected(FP8_INPUT_SCALES, FLOATS, ONE_ELEMENT))
        return found
    zeros = Expected(("weight_zero_point",), (element,), scales, not scheme.is_symmetric)
    if scheme.is_packed and not scheme.is_float:
        weight = Expected(("weight_packed",), ("I32",), [(n, cdiv(k, per_word))])
        zeros = zeros._replace(dtypes=("I32", "I8"), shapes=[(cdiv(n, per_word), groups), *scales])
    found = [
        weight,
        Expected(("weight_scale",), FLOATS, scales),
        zeros,
        Expected(("weight_g_idx",), INDICES, [(k,)], scheme.has_activation_order),
        Expected(("weight_shape",), INDICES, [(2,)], is_required=False),
    ]
    if how and how.is_static:
        found.append(Expected(("input_scale",), FLOATS, ONE_ELEMENT))
        found.append(Expected(("input_zero_point",), (element,), ONE_ELEMENT, is_required=False))
    return found


def _awq(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    values, zero = (
        _fields(saved[name], 4).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1)[:, :n].T
        for name in ("qweight", "qzeros")
    )
    return Weights(values, saved["scales"].T, zero)


def _gptq(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    words = saved["qzeros"]
    as_stored = _fields(words, scheme.bits)[:, :n]
    if scheme.is_symmetric and (bool((as_stored == 0).all()) or bool((as_stored == -1).all())):
        # It is the middle of the range. Writers store that or one less, whichever format they name.
        zero = torch.zeros_like(as_stored)
    elif scheme.format == "gptq":  # which takes one from every field, and lets it borrow
        zero = _fields(words + (0x11111111 if scheme.bits == 4 else 0x01010101), scheme.bits)[:, :n]
    else:
        zero = as_stored
    values = _fields(saved["qweight"].T, scheme.bits)[:, :k]
    return _in_group_order(Weights(values, saved["scales"].T, zero.T), saved.get("g_idx"), scheme)


def _by_rows(saved: Saved, scheme: Scheme, n: int, k: int) -> Weights:
    if "weight_shape" in saved and saved["weight_shape"].tolist() != [n, k]:
        found = saved["weight_shape"].tolist()
        raise ArgumentError(f"its `weight_shape` is {found}, but its config gives {[n, k]}")
    if "weight_packed" in saved:
        values = _fields(saved["weight_packed"], scheme.bits)[:, :k]
    else:
        values = saved["weight"]
        if scheme.bits == 4 and not -8 <= values.min() <= values.max() <= 7:
            raise ArgumentError("its `weight` does not fit the 4 bits that its config gives")
    scale = next(saved[name] for name in FP8_SCALES if name in saved)
    if scale.dtype is torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale if scale.element_size() == 2 else scale.float()
    scale = scale if scale.dim() == 2 else scale.view(-1, 1)
    zero = None if scheme.is_symmetric else _zero_points(saved["weight_zero_point"], scale, scheme)
    for name in ("input_zero_point", *["weight_zero_point"] * scheme.is_symmetric):
        if name in saved and saved[name].float().any():
            raise ArgumentError(f"its `{name}` is not zero, but its config says symmetric")
    input_scale = next((saved[n].float().view(()) for n in FP8_INPUT_SCALES if n in saved), None)
    weights = Weights(values, scale, zero, None, input_scale)
    return _in_group_order(weights, saved.get("weight_g_idx"), scheme)


def _zero_points(saved: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    """Unpack compressed-tensors' zero points, which are packed along N if there are several."""
    if saved.dtype is torch.int32 and saved.dim() == 2 and saved.numel() < scale.numel():
        return _fields(saved.T, scheme.bits)[:, : len(scale)].T
    if saved.dtype is not torch.int8 or saved.numel() != scale.numel():
        found = f"{saved.dtype} of {list(saved.shape)}"
        raise ArgumentError(f"its `weight_zero_point` is {found}, which does not fit its scales")
    return saved.reshape(scale.shape)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Unpack rows of int32 words, which hold unsigned fields lowest first, and centre them on 0."""
    fields = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=2).flatten(1)
    return (fields - (1 << bits - 1)).view(torch.int8)


def _in_group_order(weights: Weights, groups: Tensor | None, scheme: Scheme) -> Weights:
    """Sort the columns by group, so that a checkpoint with activation order needs no look-up."""
    if groups is None or (not scheme.has_activation_order and bool((groups < 0).all())):
        return weights
    places = torch.arange(weights.values.shape[1], device=groups.device)
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, places // (scheme.group or len(places))):
        raise ArgumentError(f"its `g_idx` does not make groups of {scheme.group or len(places)}")
    if torch.equal(order, places):
        return weights
    return weights._replace(values=weights.values[:, order], order=order.int())
