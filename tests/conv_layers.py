"""Random convolution layers, with PyTorch's own results and gradients in fp64."""

from math import floor, log2, prod

import torch
from every_config import rounded_once
from helpers import randn
from torch.nn import functional

from tilewright.ops._conv.functions import AnyConvCall, WeightCall


def last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


class Layer:
    """A convolution with random tensors, and the exact values of its result and gradients."""

    def __init__(self, shape, filters, taps, stride=1, padding=0, dilation=1, groups=1, **others):
        self.dtype, self.is_last = others.get("dtype", torch.half), others.get("is_last", True)
        self.sums_exactly = others.get("sums_exactly", False)
        each = [(v,) * len(taps) if type(v) is int else v for v in (stride, padding, dilation)]
        self.knobs = dict(zip(("stride", "padding", "dilation"), each, strict=True), groups=groups)
        depth, self.taps = shape[1] // groups, taps
        self.x = self.random(*shape)
        self.weight = self.random(filters, depth, *taps, scale=(depth * prod(taps)) ** -0.5)
        inputs = [t.double().requires_grad_() for t in (self.x, self.weight)]
        with torch.backends.cudnn.flags(enabled=False):
            self.out = getattr(functional, f"conv{len(taps)}d")(*inputs, None, *self.knobs.values())
            self.grad = self.random(*self.out.shape, scale=(self.out.numel() / filters) ** -0.25)
            self.grad_x, self.grad_weight = torch.autograd.grad(
                self.out, inputs, self.grad.double()
            )

    def random(self, *shape, scale=1.0):
        tensor = randn(*shape, dtype=self.dtype, scale=scale)
        if self.sums_exactly:  # few multiples of a power of two, whose long sums fp32 holds
            unit = 2.0 ** floor(log2(scale))
            tensor = (tensor / unit).round() * unit
        return last(tensor) if self.is_last else tensor

    def calls(self, fused=False):
        """Gives the calls for the result and the two gradients, each with its check."""
        axes = zip(self.x.shape[2:], self.taps, *list(self.knobs.values())[:3], strict=True)
        unread = [(size + 2 * p - (k - 1) * d - 1) % s for size, k, s, p, d in axes]
        common = self.knobs | {"channels_last": self.is_last}
        for x, extra, exact in ((self.x, None, self.out), (self.grad, unread, self.grad_x)):
            given = common | {"x": x, "weight": self.weight, "output_padding": extra}
            if fused:
                given |= {"bias": randn(exact.shape[1], dtype=self.dtype), "activation": "relu"}
                exact = (exact.movedim(1, -1) + given["bias"]).movedim(-1, 1).clamp(min=0)
            if fused == "with a residual":
                given["residual"] = self.random(*exact.shape)
                exact = exact + given["residual"]
            yield AnyConvCall.of("_convolution", given), rounded_once(exact, self.dtype, 3e-4)
        given = common | {"x": self.x, "grad": self.grad, "kernel_size": self.taps}
        check = rounded_once(self.grad_weight, self.dtype, 1e-3)
        yield WeightCall.of("_conv_weight_gradient", given), check
