"""Each op's best config of every kernel family runs on the GPU, on ragged shapes, against fp64."""

import pytest
import torch
from conv_layers import Layer
from every_config import Forced, check_configs, within
from helpers import DEVICE, WHERE, exact, operands, randn
from torch.nn import functional

from tilewright import ops
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.weight_gradient.config import WeightConfig

pytestmark = [pytest.mark.gpu, pytest.mark.smoke]

SHAPES = [(2920, 2816, 1152), (328, 768, 4608), (24, 256, 4608)]  # many waves, one, and few rows
LAST = torch.channels_last


def close_to(expected):
    return within(expected, 2e-2, 2e-2)


def dense():
    for m, n, k in SHAPES:
        a, b = operands(m, n, k)
        bias = randn(n)
        forced = Forced.of(ops.linear, a, b.T, bias, activation="gelu")
        yield forced, close_to(exact(a, b, bias, "gelu"))


def gated():
    for m, n, k in SHAPES:
        x, both = operands(m, 2 * n, k)
        gate, up = both.T.chunk(2)
        expected = exact(x, gate.T, activation="silu") * exact(x, up.T)
        yield Forced.of(ops.gated_linear, x, gate, up), close_to(expected)


def eight_bit():
    for m, n, k in SHAPES:
        a, b = (torch.randint(-9, 9, (rows, k), device=WHERE, dtype=torch.int8) for rows in (m, n))
        yield Forced.of(ops.int8_mm, a, b.T), within(exact(a, b.T), 0, 0)
        if DEVICE.has_fp8:
            a, b = (x.float().to(torch.float8_e4m3fn) for x in (a, b))
            scales = [
                torch.full(s, 1 / 32, device=WHERE) for s in ((m, k // 128), (k // 128, n // 128))
            ]
            yield Forced.of(ops.scaled_mm, a, b.T, *scales), close_to(exact(a, b.T) / 1024)


def weight_only():
    for m, n, k in SHAPES[1:]:
        a, scale = randn(m, k, scale=k**-0.5), randn(k // 128, n, scale=0.2)
        weights = torch.randint(-8, 8, (k, n), device=WHERE, dtype=torch.int8)
        expected = exact(a, weights * scale.double().repeat_interleave(128, 0))
        yield Forced.of(ops.mixed_mm, a, ops.pack_int4(weights), scale), close_to(expected)


def grouped():
    a, b = randn(3000, 520), randn(3, 1288, 520, scale=520**-0.5).mT
    parts = zip(a.split([700, 0, 2300]), b, strict=True)
    offs = torch.tensor([700, 700, 3000], device=WHERE, dtype=torch.int32)
    yield Forced.of(ops.grouped_mm, a, b, offs), close_to(torch.cat([exact(*p) for p in parts]))


def convolution():
    for batch, channels, groups, taps in ((24, 128, 1, 3), (2, 512, 1, 3), (4, 96, 96, 7)):
        x = randn(batch, channels, 27, 29).to(memory_format=LAST)
        weight = randn(
            channels, channels // groups, taps, taps, scale=(groups / channels) ** 0.5 / taps
        )
        options = (None, 1, taps // 2, 1, groups)
        forced = Forced.of(ops.conv2d, x, weight.to(memory_format=LAST), *options)
        yield forced, close_to(functional.conv2d(x.double(), weight.double(), *options))


def convolutions_gradients():
    for groups in (1, 128):
        _, *gradients = Layer((8, 128, 27, 29), 128, (3, 3), 2, 1, groups=groups).calls()
        yield from ((Forced(call), check) for call, check in gradients)


def test_every_family_of_every_op():
    kinds = (dense, gated, eight_bit, weight_only, grouped, convolution, convolutions_gradients)
    cases = [case for kind in kinds for case in kind()]
    for place, (forced, check) in enumerate(cases):
        if forced.call.returns_list:
            cases[place] = (forced, lambda results, check=check: check(results[0]))
    check_configs(cases)
    if DEVICE.runs_hopper_kernel:
        ran = {(forced.task.op, c.family.name) for forced, _ in cases for c in forced.leaders}
        families = {*ConvConfig.families(), *WeightConfig.families()}
        assert {family for _, family in ran} == {family.name for family in families}
        assert ran >= {(op, family) for op, _ in ran for family in ("pointer", "cooperative")}
