"""Under `bitwise`, no time decides a result's bits."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE
from user_kernels import Judge, blocks, double, ramp, row_sums, warnings, winner, zeros

import tilewright

ROWS, WIDTH = 8, 96


@triton.jit
def sums(x, out, n, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """BLOCK rows a program, which changes no bits. STEP changes the order of the sum."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(STEP):
        for column in range(first, n, STEP):
            total += tl.load(x + rows * n + column)
    tl.store(out + rows, total)


def config(block, step):
    return triton.Config({"BLOCK": block, "STEP": step})


CONFIGS = [config(2, 1), config(4, 1), config(8, 3)]


def summed(kernel, judge, x):
    out = zeros(ROWS)
    kernel[judge.grid(ROWS)](x, out, x.shape[1])
    return out


def in_order(x):
    total = zeros(ROWS)
    for column in x.T:
        total += column
    return total


@pytest.fixture
def x():
    return torch.randn(ROWS, 24, device=WHERE)


def test_the_fastest_config_with_the_first_ones_bits_wins(x, tmp_path, caplog):
    for run, speeds in enumerate(itertools.islice(itertools.permutations([1, 2, 3]), 5)):
        times = dict(zip((2, 4, 8), speeds, strict=True))
        judge = Judge(times.get)
        with tilewright.settings(bitwise=True, store=tmp_path / str(run)):
            kernel = judge.tuned(sums, CONFIGS)
            assert torch.equal(summed(kernel, judge, x), in_order(x))
        assert winner(kernel) == min((2, 4), key=times.get)
    assert not warnings(caplog)


def test_a_winner_from_without_the_setting_is_neither_used_nor_lost(x):
    judge = Judge()
    kernel = judge.tuned(sums, CONFIGS)
    assert not torch.equal(summed(kernel, judge, x), in_order(x)) and winner(kernel) == 8
    for mode, block in (("predict", 2), ("serve", 2), ("tune", 4), ("frozen", 4)):
        with tilewright.settings(bitwise=True, mode=mode):
            assert torch.equal(summed(kernel, judge, x), in_order(x)) and winner(kernel) == block
    summed(kernel, judge, x)
    assert winner(kernel) == 8


def test_another_first_config_is_another_search(x, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BITWISE", "1")
    judge = Judge(lambda block: block)
    for configs, block in ((CONFIGS, 2), (CONFIGS[::-1], 8), (CONFIGS[1:], 4)):
        summed(kernel := judge.tuned(sums, configs), judge, x)
        assert winner(kernel) == block


def test_inputs_of_zeros_prove_nothing():
    judge = Judge()
    with tilewright.settings(bitwise=True):
        summed(kernel := judge.tuned(sums, CONFIGS), judge, zeros(ROWS, 24))
    assert winner(kernel) == 2


def test_a_wrong_first_config_sets_no_standard():
    judge = Judge(lambda block: 1 / block if block < 64 else 9)
    x, out = torch.ones(2, WIDTH, device=WHERE), zeros(2)
    with tilewright.settings(bitwise=True):
        kernel = judge.tuned(row_sums, blocks(64, 16, 32))
        kernel[judge.grid(programs=2)](x, out, WIDTH, SKIP_TAIL=True)
    assert (out == WIDTH).all() and winner(kernel) == 32


def test_it_holds_for_a_function_and_within_a_budget(x):
    def work(config):
        out = zeros(ROWS)
        sums[(ROWS // config.kwargs["BLOCK"],)](x, out, 24, **config.kwargs)
        return out

    with tilewright.settings(bitwise=True):
        result = tilewright.tune(work, CONFIGS, explore=True, time_budget_s=1e-3)
    assert torch.equal(work(result.best), in_order(x))
    assert [(t.status, t.reason[:7]) for t in result.trials][2] == ("skipped", "bitwise")


@pytest.mark.parametrize("by_variable", [False, True])
def test_nothing_is_explored(by_variable, monkeypatch):
    searches = tilewright.stats().searches
    monkeypatch.setenv("TILEWRIGHT_BITWISE" if by_variable else "TILEWRIGHT_EXPLORE", "1")
    tilewright.install()
    try:
        with tilewright.settings(**{"explore" if by_variable else "bitwise": True}):
            double[(2,)](ramp(100), zeros(100), 100, BLOCK=64)
            tilewright.autotune(blocks(64), [], explore=True)(double)[(2,)](ramp(9), zeros(9), 9)
    finally:
        tilewright.uninstall()
    assert tilewright.stats().searches == searches


def test_it_warns_if_the_first_config_does_not_repeat_itself(caplog):
    calls = itertools.count()

    def work(config):
        out = zeros(100)
        double[(2,)](ramp(100) + 1e-5 * next(calls), out, 100, **config)
        return out

    with tilewright.settings(bitwise=True):
        assert tilewright.tune(work, [{"BLOCK": 64}, {"BLOCK": 128}]).best == {"BLOCK": 64}
    assert ["bitwise cannot hold" in text for text in warnings(caplog)] == [True]
