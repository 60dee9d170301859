import pytest
import torch
from helpers import operands, randn

import tilewright
from tilewright import ArgumentError, ops
from tilewright._gpu.pool import POOL


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_it_tells_predicted_from_measured_from_stored():
    a, b = operands(32, 48, 64)
    with tilewright.settings(mode="predict"):
        predicted = tilewright.explain(ops.mm, a, b)
    measured, stored = (tilewright.explain("mm", a, b) for _ in range(2))
    assert [e.source for e in (predicted, measured, stored)] == ["predicted", "measured", "stored"]
    assert predicted.choice.rank == 1 and predicted.choice.measured_us is None
    assert stored.choice.params == measured.choice.params and stored.choice.measured_us > 0
    times_us = [option.measured_us for option in stored.runners_up if option.measured_us]
    assert times_us and times_us == sorted(times_us)
    assert stored.choice.name in str(stored) and "measured" in str(stored)


def test_it_explains_the_very_call(store):
    x, weight, bias = randn(2, 8, 32), randn(16, 32), randn(16)
    ops.linear(x, weight, bias, activation="gelu")
    with tilewright.settings(mode="frozen"):
        explanation = tilewright.explain(ops.linear, x, weight=weight, bias=bias, activation="gelu")
    assert (explanation.source, explanation.problem) == ("stored", "matmul+bias+gelu 16x16x32 fp16")


def test_it_writes_to_no_argument():
    (a, b), out = operands(16, 16, 32), randn(16, 16)
    before = out.clone()
    tilewright.explain(ops.addmm, out, a, b, beta=2, out=out)
    assert torch.equal(out, before)


def test_a_card_that_is_not_here_needs_no_data_and_no_compiler(store):
    jobs = len(POOL._jobs)
    explanation = tilewright.explain(ops.mm, meta(4096, 4096), meta(4096, 4096).T, device="h200")
    options = [explanation.choice, *explanation.runners_up]
    assert (explanation.device, explanation.source) == ("H200", "predicted")
    assert [option.rank for option in options] == list(range(1, len(options) + 1))
    best = explanation.choice
    assert best.bound == "tensor cores" and best.fullness > 0.9
    assert best.store_us < best.compute_us < best.predicted_us
    assert best.compute_us == pytest.approx(2 * 4096**3 / 1e9, rel=0.15)  # about a petaflop
    assert len(POOL._jobs) == jobs and not store.exists()


def test_it_names_the_rule_that_rejects_a_config():
    explanation = tilewright.explain(ops.mm, meta(256, 64), meta(64, 256), device="t4")
    assert explanation.choice.backend == "torch" and "data sheet" in explanation.constants
    assert {r.reason for r in explanation.rejected} == {'breaks "the device has this type"'}
    assert "the device has this type" in str(explanation)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((torch.mm, meta(2, 2), meta(2, 2)), "tilewright.ops"),
        ((ops.mm, meta(2, 2)), "missing"),
        ((ops.mm, meta(2, 3), meta(2, 2)), "cannot multiply"),
        ((ops.mm, meta(0, 2), meta(2, 2)), "zero"),
        ((ops.mm, meta(2, 2).double(), meta(2, 2).double()), "goes to PyTorch"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ArgumentError, match=cause):
        tilewright.explain(*call)
