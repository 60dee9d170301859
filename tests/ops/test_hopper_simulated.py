"""The Hopper kernels' logic against fp64, on `hopper_simulator.py`."""

import pytest
import torch
from every_config import rounded_once, within
from helpers import exact, operands, randn
from hopper_simulator import check_sample, simulated
from torch.nn import functional

from tilewright import ops

FP16, LAST = torch.float16, torch.channels_last


def test_dense():
    a, b = operands(330, 136, 2000)
    bias, residual = randn(136), randn(330, 136)
    forced = simulated(ops.linear, a, b.T, bias, activation="silu", residual=residual)
    families = check_sample(forced, rounded_once(exact(a, b, bias, "silu", residual), FP16))
    assert families == {"cooperative", "ping_pong", "stream_k"}


def test_conv2d():
    x, weight = (
        t.to(memory_format=LAST) for t in (randn(3, 72, 13, 11), randn(136, 72, 3, 2) / 20)
    )
    knobs = (None, (1, 2), (2, 1), (2, 1))
    expected = functional.conv2d(x.double(), weight.double(), *knobs)
    assert check_sample(simulated(ops.conv2d, x, weight, *knobs), rounded_once(expected, FP16))


@pytest.mark.parametrize("form", ["int4", "along k", "along n"])
def test_weight_only(form):
    a, scale = randn(5, 2048, scale=0.02), 2.0 ** torch.randint(-3, 0, (16, 208)).half()
    values, zero = (torch.randint(-8, 8, (k, 208), dtype=torch.int8) for k in (2048, 16))
    b = {"int4": ops.pack_int4(values), "along k": values.T.contiguous().T, "along n": values}[form]
    weights = (values - zero.repeat_interleave(128, 0)) * scale.repeat_interleave(128, 0)
    forced = simulated(ops.mixed_mm, a, b, scale, zero=zero)
    assert check_sample(forced, within(exact(a, weights), 1e-3, 1e-4)) == {
        "cooperative",
        "stream_k",
    }


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ({"loaded_rows": 72}, "hangs"),
        ({"loaded_rows": 56}, "more has come"),
    ],
)
def test_the_simulator_notices_a_broken_protocol(fault, symptom):
    forced = simulated(ops.mm, *operands(64, 64, 512))
    plan = forced.plan(next(c for c in forced.configs if c.family.name == "cooperative"))
    plan.launches[0].args["tiling"] = plan.launches[0].args["tiling"]._replace(**fault)
    with pytest.raises(AssertionError, match=symptom):
        forced.launch(plan, [*forced.call.values[:4], randn(64, 64), 1, 1])
