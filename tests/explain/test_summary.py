"""`tilewright.summary` tells what was replaced, what was gained, and what was left and why."""

import pytest
import torch
from backend_passes import generating_no_code, generating_triton
from checkpoints import tiny
from helpers import WHERE, randn
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch.nn import functional

import tilewright
from tilewright import ops
from tilewright._core import ledger

FP32 = torch.float32
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler")]


@pytest.fixture(autouse=True)
def _forget():
    for record in (ledger.NOTES, ledger.GAINS, counters):
        record.clear()


def left(*words):
    lines = tilewright.summary().left_alone.items()
    return sum(count for line, count in lines if all(word in line for word in words))


def test_a_process_that_has_missed_us_is_told_so():
    assert "seen nothing" in str(tilewright.summary())


def test_converted_layers_and_their_gains(monkeypatch):
    class Special(nn.Linear):
        pass

    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    model = tilewright.convert(nn.Sequential(nn.Linear(16, 16), Special(16, 8)).to(WHERE))
    with torch.no_grad():
        model(randn(4, 16, dtype=FP32))
    summary = tilewright.summary()
    assert summary.replaced == {"Linear layers, converted": 1} and left("Special", "subclass") == 1
    ((problem, gain),) = summary.chosen.items()
    assert gain.time_us > 0 and gain.before_us > 0
    assert f"{problem}: {gain.choice}" in str(summary) and "x PyTorch's" in str(summary)
    with tilewright.settings(mode="predict"):
        ops.mm(*randn(2, 8, 8))
    assert "not timed" in str(tilewright.summary())


@torch.no_grad()
def test_a_graph_tells_of_itself_even_from_inductors_cache(ours):
    def block(x, weights, signal, taps):
        first, second, third = weights
        hidden = functional.linear(x, first, first[0]).relu()
        gated = (hidden @ second).clamp(max=1) * (hidden @ third)
        return gated, functional.conv_transpose1d(signal, taps, stride=17)

    given = randn(4, 16, dtype=FP32), [randn(16, 16, dtype=FP32) for _ in range(3)]
    given += randn(1, 2, 9, dtype=FP32), randn(2, 2, 3, dtype=FP32)
    for times in (1, 2):
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        with generating_triton():
            torch.compile(block, backend="tilewright")(*given)
        assert tilewright.summary().replaced["linear, with bias, relu folded in"] == times
        assert left("a gate") == left("convolution", "no kernel of ours") == times


@torch.no_grad()
def test_a_norm_that_nearly_folds(ours):
    def layer(x, scale, weight, offset):
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return functional.linear(normed * (scale + offset if offset else scale), weight)

    given = randn(2, 32, dtype=FP32), randn(32, dtype=FP32), randn(16, 32, dtype=FP32)
    with generating_triton():
        torch.compile(layer, backend="tilewright")(*given, 0)
        assert not left("a norm") and "norm folded in" in str(tilewright.summary())
        torch.compile(layer, backend="tilewright", dynamic=False)(*given, 2)
    assert left("a norm", "not an RMS norm times a stored weight") == 1


def small_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return tiny("llama", **sizes, num_hidden_layers=2, vocab_size=32).to(WHERE)


@torch.no_grad()
def test_a_mask_that_is_kept(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    model, words = small_llama(), torch.ones(2, 8, dtype=torch.int64, device=WHERE)
    with generating_no_code():
        torch.compile(model, backend="tilewright")(words, attention_mask=words.triu())
    assert left("attention with a mask", "settings") == 2


def test_layers_that_dynamo_gives_up_on(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    seen = []

    def layer(x):
        seen.append(x.shape)
        return x.sin()

    def model(x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

    with generating_no_code():
        torch.compile(model, backend="tilewright")(randn(4, dtype=FP32).requires_grad_())
    assert left("runs eagerly", "skip_fwd_side_effects_in_bwd_under_checkpoint")
