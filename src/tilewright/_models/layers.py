"""A `QuantisedLinear` holds a layer's weights as our ops want them, and calls those ops."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tilewright import ops
from tilewright._models.formats import Weights
from tilewright._models.schemes import Activations, Scheme
from tilewright.ops._framework.call import SIXTEEN_BIT
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

BUFFERS = ("values", "scale", "zero", "order", "input_scale")

Buffers = dict[str, Tensor | None]


class Quantised(nn.Module):
    """Until it is filled, a buffer of its size shows transformers where it is to lie."""

    values: Tensor  # [N, K]; or packed, [K / 4, N]
    scale: Tensor  # [groups, N or 1], or [blocks of K, blocks of N]
    zero: Tensor | None
    order: Tensor | None
    input_scale: Tensor | None

    def __init__(self, scheme: Scheme, in_features: int, out_features: int, count: int = 1) -> None:
        nn.Module.__init__(self)  # and not `nn.Linear`'s, which would allocate a weight
        self.scheme, self.in_features, self.out_features = scheme, in_features, out_features
        room = torch.empty(count * in_features * out_features * scheme.bits // 8, dtype=torch.uint8)
        self.register_buffer("values", room, persistent=False)

    def fill(self, buffers: Buffers) -> None:
        for name in BUFFERS:
            self.register_buffer(name, buffers[name])
        if self.zero is not None and not self.zero.is_meta and not self.zero.any():
            self.zero = None  # which saves reading them

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.scheme}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to(dtype)` and its like move the buffers, but do not cast them."""
        own = {id(buffer) for buffer in self.buffers(recurse=False)}

        def keeping_types(tensor: Tensor) -> Tensor:
            if id(tensor) in own and (sample := fn(tensor.new_empty(0))).dtype is not tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(keeping_types, recurse)  # type: ignore[no-untyped-call]

    def _matrices(self) -> Tensor:
        return self.values if self.scheme.bits == 4 else self.values.mT

    def _sixteen_bit(self, x: Tensor) -> Tensor:
        return x if x.dtype in SIXTEEN_BIT else x.to(torch.bfloat16)

    def _quantise(self, x: Tensor, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.scheme.activations is not None
        x, scale = quantise(x, self.values.dtype, self.scheme.activations, static_scale)
        if self.scheme.by_block:
            scale = scale.expand(x.shape[0], self.scale.shape[-2]).contiguous()
        return x, scale


class _NoWeight:
    """Says where a quantised layer's weights lie, which PEFT asks, and refuses all else."""

    dtype = torch.int8  # so that an adapter is not cast to it

    def __init__(self, layer: "QuantisedLinear") -> None:
        self.device = (layer.joined or layer).values.device
        self.shape = torch.Size((layer.out_features, layer.in_features))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a quantised layer has no plain weight, so nothing can use its `{name}`: an adapter "
            "runs beside such a layer, and cannot be merged into it"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("device", "shape"):
            self.__getattr__(name)
        vars(self)[name] = value


class _WeightOfLayer:
    """Gives way to an attribute of the layer's own, as it has while its model loads."""

    def __get__(self, layer: "QuantisedLinear | None", _: Any) -> Any:
        return self if layer is None else _NoWeight(layer)


class QuantisedLinear(Quantised, nn.Linear):
    """Its weights are its own, or the columns from `start` on of `joined`, which siblings share.

    It is an `nn.Linear`, as PEFT puts adapters on nothing else.
    """

    weight: Any = _WeightOfLayer()
    bias: Any

    def __init__(self, scheme: Scheme, n: int, k: int, has_bias: bool) -> None:
        Quantised.__init__(self, scheme, k, n)
        self.bias = nn.Parameter(torch.empty(n)) if has_bias else None
        self.joined: Quantised | None = None
        self.start = 0

    def forward(self, input: Tensor) -> Tensor:
        op, args, kwargs = self.call(input.reshape(-1, self.in_features))
        result: Tensor = op(*args, **kwargs)
        return result.view(*input.shape[:-1], self.out_features).to(input.dtype)

    def call(self, x: Tensor) -> tuple[Any, tuple[Tensor, ...], dict[str, Any]]:
        """The op comes with its arguments, by position and by name."""
        if self.scheme.activations:
            rows, scale = self._quantise(x, self.input_scale)
            op = ops.scaled_mm if self.scheme.is_float else ops.int8_mm
            others = {"bias": self.bias, "out_dtype": x.dtype}
            return op, (rows, self._matrices(), scale, self.scale), others
        holder, columns = self.joined or self, slice(self.start, self.start + self.out_features)
        x = self._sixteen_bit(x if holder.order is None else x.index_select(1, holder.order))
        weights: list[Any] = [holder._matrices(), holder.scale, holder.zero]
        if holder is not self:
            weights = [None if whole is None else whole[:, columns] for whole in weights]
        options = {"bias": self.bias, "zero": weights[2], "group_size": self.scheme.group}
        return ops.mixed_mm, (x, *weights[:2]), options


class ScaledActivation(nn.Module):
    """An activation of an AWQ model, whose scales the next layer's weights have been given."""

    scales: Tensor

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = activation
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.act(x) / self.scales
        return result.to(x.dtype)


def buffers_of(weights: Weights, scheme: Scheme) -> Buffers:
    def by_columns(t: Tensor) -> Tensor:
        if scheme.by_block and not scheme.activations:  # to `mixed_mm`, blocks are groups
            t = t.repeat_interleave(SCALE_BLOCK, 0)[: len(values)]
        return t.T.contiguous()

    values, scale, zero = weights[:3]
    return {
        "values": ops.pack_int4(values.T) if scheme.bits == 4 else values.contiguous(),
        "scale": by_columns(scale.float() if scheme.activations else scale),
        "zero": None if zero is None else by_columns(zero),
        "order": weights.order,
        "input_scale": weights.input_scale,
    }


def quantise(
    x: Tensor, dtype: torch.dtype, how: Activations, static_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Rows of [M, K] come back in `dtype`, with scales of [], [M, 1] or [M, blocks of K]."""
    x, depth, is_integer = x.float(), x.shape[1], dtype is torch.int8
    least, most = (-128, 127) if is_integer else (torch.finfo(dtype).min, torch.finfo(dtype).max)
    if static_scale is not None:
        scale = static_scale
    else:
        sizes = x.abs()
        if how.span == "block":
            sizes = nn.functional.pad(sizes, (0, -depth % SCALE_BLOCK))
            largest = sizes.unflatten(1, (-1, SCALE_BLOCK)).amax(2)
        else:
            largest = sizes.amax() if how.span == "tensor" else sizes.amax(1, keepdim=True)
        scale = (largest / ((most - least) / 2)).clamp(min=torch.finfo(torch.float32).tiny)
        scale = scale.log2().ceil().exp2() if how.has_power_of_two_scales else scale
    x = x / (scale.repeat_interleave(SCALE_BLOCK, 1)[:, :depth] if how.span == "block" else scale)
    return (x.round() if is_integer else x).clamp(least, most).to(dtype), scale
