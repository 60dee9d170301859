"""A small call of every op, beside the PyTorch expression that it stands for."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from helpers import WHERE, randn
from torch.nn import functional

from tilewright import ops
from tilewright.ops import grouped

FP32, FP8, LAST = torch.float32, torch.float8_e4m3fn, torch.channels_last


def floats(*shape):
    return randn(*shape, dtype=FP32, scale=0.3).requires_grad_()


def images(*shape):
    return randn(*shape, dtype=FP32, scale=0.3).to(memory_format=LAST).requires_grad_()


def heads(count, tokens):
    return randn(2, count, tokens, 16).requires_grad_()


def past(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool, device=WHERE).tril(1)


def integers(*shape):
    return torch.randint(-8, 8, shape, dtype=torch.int8, device=WHERE)


def table(*values):
    return torch.tensor(values, dtype=torch.int32, device=WHERE)


# Each takes the size that varies, and gives the arguments.
CALLS = {
    "mm": lambda m: ((floats(m, 16), floats(24, 16).detach().T.requires_grad_()), {}),
    "bmm": lambda m: ((floats(2, m, 16), floats(2, 16, 8)), {}),
    "addmm": lambda m: ((floats(8), floats(m, 16), floats(16, 8)), {"beta": 2, "alpha": 0.5}),
    "linear": lambda m: (
        (floats(2, m, 16), floats(8, 16), floats(8)),
        {"activation": "gelu", "residual": floats(2, m, 8)},
    ),
    "gated_linear": lambda m: (
        (floats(2, m, 16), floats(8, 16), floats(8, 16), floats(8), floats(8)),
        {"activation": "silu"},
    ),
    "scaled_mm": lambda m: (
        (randn(m, 32, dtype=FP8), randn(16, 32, dtype=FP8).T, *floats(2).detach().abs()),
        {"out_dtype": FP32},
    ),
    "int8_mm": lambda m: ((integers(m, 32), integers(16, 32).T, floats(m, 1)), {"out_dtype": FP32}),
    "mixed_mm": lambda m: ((randn(m, 32).requires_grad_(), integers(32, 16), randn(16)), {}),
    "pack_int4": lambda m: ((integers(70, m),), {}),
    "grouped_mm": lambda m: ((floats(m, 16), floats(2, 16, 8), table(2, m - 1)), {}),
    "conv2d": lambda m: (
        (images(2, 8, m, 4), images(4, 8, 3, 1), floats(4), 1, [1, 0]),
        {"activation": "add_relu", "residual": images(2, 4, m, 4)},
    ),
    "conv1d": lambda m: (
        (floats(2, 8, m), floats(4, 4, 3), floats(4), 1, 2, 2, 2),
        {"activation": "add_relu", "residual": floats(4, m)},
    ),
    "conv3d": lambda m: (
        (floats(2, 8, m, 2, 3), floats(4, 8, 3, 1, 2), None, [1, 1, 2], [1, 0, 0]),
        {"activation": "add_relu", "residual": floats(2, 4, m, 2, 1)},
    ),
    "attention": lambda m: ((heads(4, m), heads(2, 7), heads(2, 7), past(m, 7)), {"scale": 0.5}),
    "conv_transpose2d": lambda m: ((images(2, 8, m, 4), floats(8, 4, 2, 2), None, 2), {}),
}


def with_gradients(function, args, kwargs):
    result = function(*args, **kwargs)
    leaves = [t for t in (*args, *kwargs.values()) if getattr(t, "requires_grad", False)]
    return result, torch.autograd.grad(result, leaves, result.detach()) if leaves else ()


def _linear(x, weight, bias, activation, residual):
    return getattr(functional, activation)(functional.linear(x, weight, bias)) + residual


def _gated(x, gate_weight, up_weight, gate_bias, up_bias, activation):
    gate = getattr(functional, activation)(functional.linear(x, gate_weight, gate_bias))
    return gate * functional.linear(x, up_weight, up_bias)


def _conv(convolve, *args, activation, residual):
    assert activation == "add_relu"
    return (convolve(*args) + residual).relu()


def _scaled(a, b, scale_a, scale_b=1, *, out_dtype):
    """Autocast leaves PyTorch's 8-bit products alone, as it does fp64."""
    return ((a.double() @ b.double()) * scale_a * scale_b).to(out_dtype)


def _grouped(a, b, offs):
    groups = zip(b, pairwise([0, 2, len(a) - 1]), strict=True)  # as `CALLS` has them
    result = torch.cat([a[start:end] @ weights for weights, (start, end) in groups])
    return functional.pad(result, (0, 0, 0, 1))


def _attention(q, k, v, mask, scale):
    scores = scale * q @ k.repeat_interleave(2, 1).mT
    return scores.masked_fill(~mask, -torch.inf).softmax(3).to(scores.dtype) @ v.repeat_interleave(
        2, 1
    )


def _packed(b):
    planes = functional.pad(b, (0, 0, 0, -len(b) % 64)).unflatten(0, (-1, 4, 16)).int() & 15
    return sum(planes[:, i] << 4 * i for i in range(4)).flatten(0, 1).short()


class Op(NamedTuple):
    ours: Callable
    pytorchs: Callable
    arguments: Callable  # gives them by position and by name
    flops: int
    is_differentiable: bool = True


def _op(name, pytorchs, flops, **others):
    def ours(*args, **kwargs):
        return getattr(ops, name)(*args, **kwargs)

    return name, Op(ours, pytorchs, partial(CALLS[name], 5), flops, **others)


def _contiguous(name):
    """These write into a tensor of the caller's. The table gathers rows in their own order."""
    is_along_k, is_transposed = "_k_grouped" in name, "_nt_" in name

    def ours(a, b, places, groups, ends):
        function = getattr(grouped, name)
        if is_along_k:
            return function(a, b, a.new_empty(1, 16, 16), (places, groups[:1], ends), False)
        return function(a, b, a.new_empty(128, 16), (groups, places) if "fused" in name else groups)

    def pytorchs(a, b, *_):
        if is_along_k:
            return (a.double().T @ b.double()).to(a.dtype)[None]
        return (a.double() @ (b[0].T if is_transposed else b[0]).double()).to(a.dtype)

    def arguments():
        a, b = (
            randn(128, 16, scale=0.3),
            randn(*(128, 16) if is_along_k else (2, 16, 16), scale=0.3),
        )
        return (a, b, table(*range(128)), table(*[0] * 128), table(128)), {}

    return name, Op(ours, pytorchs, arguments, 2 * 128 * 16 * 16, is_differentiable=False)


OPS = dict(
    [
        _op("mm", torch.mm, 2 * 5 * 24 * 16),
        _op("bmm", torch.bmm, 2 * 2 * 5 * 8 * 16),
        _op("addmm", torch.addmm, 2 * 5 * 8 * 16),
        _op("linear", _linear, 2 * 10 * 8 * 16),
        _op("gated_linear", _gated, 2 * 10 * 16 * 16),
        _op("scaled_mm", _scaled, 2 * 5 * 16 * 32),
        _op("int8_mm", _scaled, 2 * 5 * 16 * 32),
        _op("mixed_mm", lambda a, b, scale: a @ (b * scale), 2 * 5 * 16 * 32),
        _op("pack_int4", _packed, 0, is_differentiable=False),
        _op("grouped_mm", _grouped, 2 * 5 * 8 * 16),
        _op("conv1d", partial(_conv, functional.conv1d), 2 * (2 * 4 * 5) * (4 * 3)),
        _op("conv2d", partial(_conv, functional.conv2d), 2 * (2 * 4 * 5 * 4) * (8 * 3)),
        _op("conv3d", partial(_conv, functional.conv3d), 2 * (2 * 4 * 5 * 2) * (8 * 3 * 2)),
        _op("conv_transpose2d", functional.conv_transpose2d, 2 * (2 * 8 * 5 * 4) * (4 * 2 * 2)),
        _op("attention", _attention, 4 * (2 * 4 * 5 * 7) * 16),
        *(_contiguous(name) for name in grouped.__all__ if name.endswith("_tl")),
    ]
)
