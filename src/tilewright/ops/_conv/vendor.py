"""PyTorch's candidates are cuDNN's calls, each in the layout given and in the other one."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch.machinery import is_transformed
from tilewright._tuner.task import Route
from tilewright.ops._conv.problem import Conv, Pair
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.vendor import apply_epilogue, epilogue_in_place

CUDNN, FUSED = "cudnn", "cudnn_relu"
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


class Knobs(NamedTuple):
    """These are PyTorch's arguments after the bias."""

    stride: Pair
    padding: Any  # a pair, or "same" where the two sides differ
    dilation: Pair
    groups: int
    output_padding: Pair | None  # only for a transposed convolution

    @classmethod
    def of(cls, conv: Conv) -> "Knobs":
        sizes = (conv.x.shape[2:], conv.weight.shape[2:], conv.out.shape[2:])
        axes = list(zip(*sizes, conv.stride, conv.padding, conv.dilation, strict=True))
        if conv.is_transposed:
            down, across = (o - (i - 1) * s + 2 * p - (k - 1) * d - 1 for i, k, o, s, p, d in axes)
            return cls(conv.stride, conv.padding, conv.dilation, conv.groups, (down, across))
        is_even = all(o == (i + 2 * p - (k - 1) * d - 1) // s + 1 for i, k, o, s, p, d in axes)
        return cls(
            conv.stride, conv.padding if is_even else "same", conv.dilation, conv.groups, None
        )


def candidates(conv: Conv, device: Device) -> list[Candidate]:
    """The plain call comes first, as a prediction takes that."""
    found = activation_named(conv.activation)
    fuses = (
        bool(found and found.vendor == "relu") and not conv.is_transposed and not device.interpreted
    )
    families = [CUDNN, *[FUSED] * (fuses and Knobs.of(conv).padding != "same")]
    # With one channel or one pixel on both sides, the layouts are the same.
    differ = any(
        min(o.shape[1], o.shape[2] * o.shape[3]) > 1 for o in (conv.x, conv.weight, conv.out)
    )
    layouts = [(), *[(("layout", "nchw" if conv.channels_last else "nhwc"),)] * differ]
    return [Candidate("torch", family, layout) for layout in layouts for family in families]


def plain(
    knobs: Knobs, layout: torch.memory_format, activation: str | None, *values: Any
) -> Tensor:
    x, weight, bias, residual, _ = values
    result = _convolve(knobs, x if x.dim() == 4 else x[None], weight, bias)
    if not is_transformed():  # vmap has no memory formats
        result = result.contiguous(memory_format=layout)  # a trace has been promised it
    return apply_epilogue(result if x.dim() == 4 else result[0], activation, residual)


def route(conv: Conv, candidate: Candidate, searches: bool) -> Route:
    """If it `searches`, cuDNN times its own algorithms in the first call, and remembers."""
    convolve, fuses = {CUDNN: (_convolve, False), FUSED: (_convolve_with_relu, True)}[
        candidate.family
    ]
    knobs, finish = Knobs.of(conv), epilogue_in_place(None if fuses else conv.activation)
    inner = FORMATS.get(dict(candidate.params).get("layout", ""))
    outer = FORMATS["nhwc" if conv.channels_last else "nchw"]

    def run(x: Tensor, weight: Tensor, bias: Any, residual: Any, _: Any) -> Tensor:
        if inner is not None:
            x, weight = x.to(memory_format=inner), weight.to(memory_format=inner)
        result = convolve(knobs, x, weight, bias).contiguous(memory_format=outer)
        return finish(result, residual)

    return _searching_once(run) if searches else run


def _searching_once(run: Callable[..., Tensor]) -> Route:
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
    if extra is None:
        return functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return functional.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)


def _convolve_with_relu(knobs: Knobs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.cudnn_convolution_relu(x, weight, bias, *knobs[:4])
