"""A search of a user's kernel, beside other threads, PyTorch's machinery and other processes."""

import json
import os
import signal
import threading

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, run_python
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import (
    Judge,
    add_one,
    blocks,
    cover,
    double,
    ramp,
    row_sums,
    script,
    warnings,
    winner,
    zeros,
)

import tilewright
from tilewright._core.store import catalogue

pytestmark = pytest.mark.private_api


@triton.jit
def add_every(x, step, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at * step, tl.load(x + at * step, at < n) + 1, at < n)


def meanwhile(n, write, launch=3):
    """A grid that has another thread write, in the middle of the search."""
    launches = iter(range(10**6))

    def grid(values):
        if next(launches) == launch:
            (thread := threading.Thread(target=write)).start()
            thread.join()
        return cover(n)(values)

    return grid


@pytest.mark.parametrize("launch", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"restore_value": ["x"]}, {"pre_hook": lambda args, reset_only=False: None}]
)
@pytest.mark.parametrize("part", ["a row", "a column", "one element, and past it"])
def test_another_threads_writes_beside_the_argument_stay(part, options, launch):
    table = zeros(64, 2) if part == "a column" else zeros(2, 64)
    ours, theirs = table.unbind(int(part == "a column"))
    kernel = tilewright.autotune(blocks(16, 32), ["n"], **options)(add_every)
    given = ours[:1] if part.startswith("one") else ours
    kernel[meanwhile(64, lambda: theirs.data.fill_(7), launch)](given, ours.stride(0), 64)
    assert (ours == 1).all() and (theirs == 7).all()


def test_another_threads_writes_beside_an_input_stay():
    inputs, out = ramp(128).view(2, 64), zeros(64)
    configs = blocks(16, 32, pre_hook=lambda args: None)
    grid = meanwhile(64, lambda: inputs[1].data.fill_(7))
    tilewright.autotune(configs, ["n"])(double)[grid](inputs[0], out, 64)
    assert torch.equal(out, 2 * ramp(64)) and (inputs[1] == 7).all()


@triton.jit
def add_to_tiles(tiles, n, BLOCK: tl.constexpr):
    tiles.store([0], tiles.load([0]) + 1)


def test_a_descriptor_over_a_slice():
    table = zeros(2, 16)
    kernel = tilewright.autotune(blocks(16, 32), ["n"])(add_to_tiles)
    kernel[meanwhile(1, lambda: table[1].fill_(7))](TensorDescriptor.from_tensor(table[0], [16]), 1)
    assert table.tolist() == [[1] * 16, [7] * 16]


@pytest.mark.parametrize("remedy", ["predict", "a small pool first"])
def test_the_manuals_ways_to_spare_a_large_pool_launch_on_it_once(remedy):
    judge, pool = Judge(), zeros(4096)
    kernel = judge.tuned(add_one, blocks(16, 32))
    if remedy != "predict":
        kernel[judge.grid(64)](zeros(64), 64)
    launches = []
    with tilewright.settings(mode="predict" if remedy == "predict" else "tune"):
        kernel[lambda values: launches.append(values) or cover(64)(values)](pool, 64)
    assert len(launches) == 1 and pool.sum() == 64


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, x):
        kernel[cover(len(x))](x, out := torch.empty_like(x), len(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        return None, 2 * grad


def test_a_cold_kernel_inside_selective_checkpointing():
    def layer(x):
        return (Doubled.apply(kernel, x).clone().sin() * x.sum()).cos()

    def contexts():
        saved = [torch.ops.aten.clone.default, torch.ops.aten.sum.default]
        return checkpoint.create_selective_checkpoint_contexts(saved)

    kernel, x = (
        tilewright.autotune(blocks(16, 32), ["n"])(double),
        (ramp(40) / 400).requires_grad_(),
    )
    result = checkpoint.checkpoint(layer, x, use_reentrant=False, context_fn=contexts)
    expected = torch.autograd.grad(((2 * x).sin() * x.sum()).cos().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), expected)


def test_a_trace_and_a_mode_see_a_cold_call_as_they_see_a_warm_one():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    kernel, seen = tilewright.autotune(blocks(16, 32), ["n"])(double), []
    cold, warm = (make_fx(lambda x: Doubled.apply(kernel, x))(ramp(40)).code for _ in range(2))
    assert cold == warm
    x = ramp(50)
    with Log():
        Doubled.apply(kernel, x)
        first, seen = seen, []
        Doubled.apply(kernel, x)
    assert first == seen


def test_autocast_does_not_reach_the_reference():
    x, out = torch.randn(4, 100, device=WHERE), zeros(4)
    kernel = tilewright.autotune(blocks(16, 32), ["n"], verify=lambda x: x @ x.new_ones(100, 1))
    with torch.autocast(WHERE.type, torch.bfloat16):
        kernel(row_sums)[(4,)](x, out, 100)
    torch.testing.assert_close(out, x.sum(1))


def test_deterministic_mode_takes_the_first_right_config_whatever_is_fastest(tmp_path):
    configs = [triton.Config({"BLOCK": 64, "SKIP_TAIL": True}), *blocks(16, 32, 128)]
    x, results = torch.randn(8, 100, device=WHERE), []

    def run(kernel, judge, is_deterministic):
        torch.use_deterministic_algorithms(is_deterministic)
        try:
            kernel[judge.grid(programs=8)](x, out := zeros(8), 100)
        finally:
            torch.use_deterministic_algorithms(False)
        results.extend([out] * is_deterministic)
        return winner(kernel)

    for fastest in (32, 128):  # as noise might have it
        judge = Judge(lambda block, fastest=fastest: 1 + (block != fastest))
        kernel = judge.tuned(row_sums, configs)
        with tilewright.settings(store=tmp_path / str(fastest)):
            assert [run(kernel, judge, flag) for flag in (True, False, True)] == [16, fastest, 16]
    assert all(torch.equal(result, results[0]) for result in results)


@triton.jit
def partial_sums(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


@pytest.mark.parametrize("option", ["num_warps", "num_stages"])
def test_variants_of_one_layout_do_not_outvote_another(option):
    variants = [triton.Config({"BLOCK": 16}, **{option: count}) for count in (1, 2, 4)]
    judge, out = Judge(), zeros(16)
    kernel = judge.tuned(partial_sums, [*variants, *blocks(64)])
    kernel[judge.grid(256)](ramp(256), out, 256)
    assert winner(kernel) == 64 and torch.equal(out[:4], ramp(256).view(4, 64).sum(1))


@pytest.mark.parametrize("others", [(), (64,)])
def test_variants_of_one_layout_expose_a_miscompile_among_themselves(others, caplog):
    """A heuristic stands in for the compiler, which gets one number of warps wrong."""

    def score(block):
        return block + judged_warps[-1]

    def skips(args):
        judged_warps.append(args["num_warps"])
        return args["num_warps"] == 1 or args["BLOCK"] == 64

    judge, judged_warps, x = Judge(score), [], torch.randn(4, 100, device=WHERE)
    configs = [triton.Config({"BLOCK": 16}, num_warps=count) for count in (1, 2, 4)]
    kernel = judge.tuned(
        triton.heuristics({"SKIP_TAIL": skips})(row_sums), configs + blocks(*others)
    )
    kernel[judge.grid(programs=4)](x, out := zeros(4), 100)
    torch.testing.assert_close(out, x.sum(1))
    assert kernel.best_config.num_warps == 2 and "rejected config BLOCK=16" in caplog.text


def test_a_doubt_outlives_the_process_that_raised_it(command, store, tmp_path, caplog):
    def warns(n=100, **settings):
        """A new tuner has only the store to go by, as in a new process."""
        caplog.clear()
        with tilewright.settings(**settings):
            kernel = judge.tuned(row_sums, configs)
            kernel[judge.grid(programs=4)](torch.randn(4, n, device=WHERE), zeros(4), n)
        return ["majority" in message for message in warnings(caplog)] == [True]

    wrong = [triton.Config({"BLOCK": block, "SKIP_TAIL": True}) for block in (32, 64)]
    judge, configs = Judge(), blocks(8, 16) + wrong
    assert warns() and warns() and len(judge.judged) == 4
    assert warns(n=110, mode="predict") and warns(n=120) and warns(effort="exhaustive")
    catalogue.export(store, bundle := tmp_path / "bundle", bool)
    assert warns(store=tmp_path / "other", bundle=bundle, mode="frozen")
    assert "disputed" in command("cache list")[1]
    assert all(row["disputed"] for row in json.loads(command("cache list --json")[1])["results"])
    command(f"report -o {tmp_path / 'page.html'}")
    assert (
        "Disputed:</strong> the configs of row_sums(n=100)" in (tmp_path / "page.html").read_text()
    )
    configs = blocks(8, 16)
    assert not warns()


KILLED = """
import os, signal
judge = Judge()

def score(block):
    if block == 32 and sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return 1 / block

judge.score = score
kernel = judge.tuned(double, blocks(16, 32))
judge.double(kernel)
print(winner(kernel))
"""


@pytest.mark.oldest_only
def test_one_kill_from_outside_condemns_nothing(tmp_path, store):
    path = script(tmp_path, KILLED)
    assert run_python(path, "kill").returncode == -signal.SIGKILL
    (journal,) = store.rglob("*.jsonl")
    for rank in range(3):  # the same kill has ended every rank
        os.link(journal, journal.with_stem(str(rank)))
    done = run_python(path, "live")
    assert done.stdout == "32\n" and "rejected" not in done.stderr, done.stderr


@pytest.mark.oldest_only
def test_a_config_that_kills_two_processes_in_turn_is_skipped(tmp_path):
    """Here its judge does, which no test in isolation can show."""
    path = script(tmp_path, KILLED)
    runs = [run_python(path, "kill") for _ in range(3)]
    assert [run.returncode for run in runs] == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert runs[2].stdout == "16\n" and "two processes in turn" in runs[2].stderr


@pytest.mark.skipif(not hasattr(triton.knobs.autotuning, "listener"), reason="needs Triton 3.9")
def test_tritons_listener_hears_of_each_key_once(monkeypatch):
    heard, judge = [], Judge()
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **news: heard.append(news))
    for kernel in [judge.tuned(double, configs := blocks(16, 32)), judge.tuned(double, configs)]:
        judge.double(kernel), judge.double(kernel)
    searched, stored = heard
    assert searched["duration"] > 0 and not searched["cache_hit"]
    assert stored["duration"] is None and stored["cache_hit"]
    for news in heard:
        assert news["fn"] is double and news["best_config"] is configs[1]
        assert news["key"] in kernel.cache and [*news["configs_timings"]] in (
            configs,
            configs[::-1],
        )
