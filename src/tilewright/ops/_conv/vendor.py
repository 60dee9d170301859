"""PyTorch's candidates are cuDNN's calls, each in the layout given and in the other one."""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import prod
from operator import ge
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch.machinery import is_transformed
from tilewright._torch.tensors import memory_format_of
from tilewright._tuner.task import Route
from tilewright.ops._conv.problem import Conv, Sides
from tilewright.ops._conv.tensors import by_channel, laid_out, memory_format
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.vendor import apply_epilogue, epilogue_in_place

CUDNN, FUSED, BACKWARD = "cudnn", "cudnn_relu", "backward"


class Knobs(NamedTuple):
    """These are PyTorch's arguments after the bias."""

    stride: Sides
    padding: Any  # a number for each axis, or "same" where the two sides differ
    dilation: Sides
    groups: int
    output_padding: Sides | None  # only for a transposed convolution

    @classmethod
    def of(cls, conv: Conv) -> "Knobs":
        sizes = (conv.x.sides, conv.weight.sides, conv.out.sides)
        axes = list(zip(*sizes, conv.stride, conv.padding, conv.dilation, strict=True))
        if conv.is_transposed:
            extra = tuple(o - (i - 1) * s + 2 * p - (k - 1) * d - 1 for i, k, o, s, p, d in axes)
            return cls(conv.stride, conv.padding, conv.dilation, conv.groups, extra)
        is_even = all(o == (i + 2 * p - (k - 1) * d - 1) // s + 1 for i, k, o, s, p, d in axes)
        return cls(
            conv.stride, conv.padding if is_even else "same", conv.dilation, conv.groups, None
        )

    def for_input_gradient(self, x_sides: Any, weight_sides: Any) -> "Knobs":
        """Give those of the convolution that takes the result's gradient to the input's."""
        if self.output_padding is not None:
            return self._replace(output_padding=None)
        axes = zip(x_sides, weight_sides, self.stride, self.padding, self.dilation, strict=True)
        unread = tuple(0 if s == 1 else (i + 2 * p - (k - 1) * d - 1) % s for i, k, s, p, d in axes)
        return self._replace(output_padding=unread)

    @property
    def overhangs(self) -> bool:
        """Whether the output's padding holds a whole window, as only a dilation allows."""
        return any(map(ge, self.output_padding or (), self.stride))


def candidates(conv: Conv, device: Device) -> list[Candidate]:
    """The plain call comes first, as a prediction takes that."""
    found = activation_named(conv.activation)
    fuses = (
        bool(found and found.vendor == "relu") and not conv.is_transposed and not device.interpreted
    )
    families = [CUDNN, *[FUSED] * (fuses and Knobs.of(conv).padding != "same")]
    # PyTorch has depthwise kernels of its own for a gradient, and none for a transpose.
    if conv.is_transposed and conv.groups > 1 and not Knobs.of(conv).overhangs:
        families.append(BACKWARD)
    return [Candidate("torch", family, layout) for layout in layouts(conv) for family in families]


def layouts(conv: Conv) -> list[tuple[Any, ...]]:
    """List the params for the layout that was given, and for the other if it differs."""
    differ = any(min(o.shape[1], prod(o.sides)) > 1 for o in (conv.x, conv.weight, conv.out))
    return [(), *[(("layout", "nchw" if conv.channels_last else "nhwc"),)] * differ]


def inner_layout(candidate: Candidate) -> bool | None:
    """Say whether a candidate converts to channels-last or from it, if it does either."""
    return {"nhwc": True, "nchw": False}.get(dict(candidate.params).get("layout", ""))


def plain(knobs: Knobs, channels_last: bool, activation: str | None, *values: Any) -> Tensor:
    x, weight, bias, residual, _ = values
    is_batched = x.dim() == weight.dim()
    result = _convolve(knobs, x if is_batched else x[None], weight, bias)
    if not is_transformed():  # vmap has no memory formats
        result = laid_out(result, channels_last)  # a trace has been promised it
    return apply_epilogue(result if is_batched else result[0], activation, residual)


def route(conv: Conv, candidate: Candidate, searches: bool) -> Route:
    """If it `searches`, cuDNN times its own algorithms in the first call, and remembers."""
    ways: dict[str, Any] = {CUDNN: _convolve, FUSED: _convolve_with_relu}
    convolve = ways.get(candidate.family) or partial(_as_gradient, conv.out.shape)
    knobs = Knobs.of(conv)
    finish = epilogue_in_place(None if candidate.family == FUSED else conv.activation)
    inner, outer = inner_layout(candidate), memory_format(len(conv.x.shape), conv.channels_last)

    def run(x: Tensor, weight: Tensor, bias: Any, residual: Any, _: Any) -> Tensor:
        if inner is not None:
            x, weight = (t.to(memory_format=memory_format(t.dim(), inner)) for t in (x, weight))
        result = convolve(knobs, x, weight, bias).contiguous(memory_format=outer)
        return finish(result, residual)

    return searching_once(run) if searches else run


def gradient(wanted: int, grad: Tensor, x: Tensor, weight: Tensor, knobs: Knobs) -> Tensor:
    """Compute the gradient of an ordinary convolution's input, or with 1 that of its weights."""
    mask, unused = [index == wanted for index in range(3)], [0] * len(knobs.stride)
    gradients: list[Tensor] = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *knobs[:3], False, unused, knobs.groups, mask
    )
    return gradients[wanted]


def searching_once(run: Callable[..., Tensor]) -> Route:
    calls = count()

    def maybe_searching(*values: Any) -> Tensor:
        cudnn = torch.backends.cudnn
        if next(calls) or cudnn.benchmark or cudnn.deterministic:
            return run(*values)
        cudnn.benchmark = True
        try:
            return run(*values)
        finally:
            cudnn.benchmark = False

    return maybe_searching


def _convolve(knobs: Knobs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    stride, padding, dilation, groups, extra = knobs
    options: tuple[Any, ...]
    if extra is None:
        name, options = "conv", (stride, padding, dilation, groups)
    else:
        name, options = "conv_transpose", (stride, padding, extra, groups, dilation)
    result: Tensor = getattr(functional, f"{name}{len(stride)}d")(x, weight, bias, *options)
    return result


def _as_gradient(shape: Sides, knobs: Knobs, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    unread = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format_of(x))
    result = gradient(0, x, unread, weight, knobs)
    return result if bias is None else result.add_(by_channel(bias, len(knobs.stride)))


def _convolve_with_relu(knobs: Knobs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.cudnn_convolution_relu(x, weight, bias, *knobs[:4])
