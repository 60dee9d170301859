"""What only a kernel has among the guards: hooks, `do_bench` and references by name."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE
from user_kernels import (
    Judge,
    add_one,
    blocks,
    cover,
    double,
    ramp,
    row_sums,
    warnings,
    winner,
    zeros,
)

import tilewright

pytestmark = pytest.mark.private_api


def tuned(kernel, *sizes, **options):
    return tilewright.autotune(blocks(*sizes or (16, 32)), ["n"], **options)(kernel)


@triton.jit
def add_maybe(x, absent, broadcast, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + tl.load(broadcast), at < n)


def test_restore_value_takes_odd_arguments_and_a_post_hook():
    x, names = zeros(50, requires_grad=True), ["x", "absent", "broadcast"]
    kernel = tuned(add_maybe, restore_value=names, post_hook=lambda args, exception: None)
    kernel[cover(50)](x, None, ramp(1).expand(50), 50)
    assert (x == 1).all() and x._version == 0


def test_what_a_hook_writes_happens_once():
    x, out = ramp(20), zeros(20)
    configs = blocks(16, 32, pre_hook=lambda args: args["x"].add_(1))
    tilewright.autotune(configs, ["n"])(double)[cover(20)](x, out, 20)
    assert torch.equal(out, 2 * (ramp(20) + 1)) and x._version == 1


def skipping_the_tail(*right_sizes):
    return [*blocks(*right_sizes), triton.Config({"BLOCK": 64, "SKIP_TAIL": True})]


@pytest.mark.parametrize(
    ("options", "expected", "warns"),
    [
        ({}, 64, "majority"),
        ({"verify": False}, 64, None),
        ({"scratch": ["out"]}, 64, None),
        ({"verify": lambda x, out, n: out.copy_(x.sum(1))}, 16, "reference"),
        ({"verify": lambda x: {"out": x.sum(1)}}, 16, "reference"),
        ({"verify": lambda args: args["x"].sum(1)}, 16, "reference"),
        ({"verify": lambda *args: args[1].__setitem__(..., args[0].sum(1))}, 16, "reference"),
    ],
)
def test_two_configs_that_disagree(options, expected, warns, caplog):
    judge = Judge()
    kernel = judge.tuned(row_sums, skipping_the_tail(16), **options)
    for n in (100, 70) if warns == "majority" else (100,):
        kernel[judge.grid(programs=4)](torch.randn(4, n, device=WHERE), zeros(4), n)
    assert winner(kernel) == expected
    assert [warns in message for message in warnings(caplog)] == [True] * bool(warns)


def test_a_failed_search_keeps_nothing_and_a_knob_in_the_call_is_refused():
    kernel = tuned(add_one, 24, 48)
    with pytest.raises(Exception, match="power of 2"):
        kernel[(1,)](zeros(8), 8)
    assert not kernel.cache
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tuned(add_one)[(1,)](zeros(8), 8, BLOCK=8)


def test_an_interrupt_leaves_memory_whole_and_blames_no_config():
    def score(block):
        if len(judge.judged) == 2:
            raise KeyboardInterrupt
        return 1 / block

    judge, x = Judge(score), zeros(100)
    kernel = judge.tuned(add_one, blocks(16, 32))
    with pytest.raises(KeyboardInterrupt):
        kernel[judge.grid(100)](x, 100)
    assert not x.any()
    kernel[judge.grid(100)](x, 100)
    assert len(judge.judged) == 3 and winner(kernel) == 32 and (x == 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    kernel, x = tuned(add_one), torch.zeros(100, device="cuda:1")
    for _ in range(2):
        kernel[cover(100)](x, 100)
    assert (x == 2).all() and torch.cuda.current_device() == 0
