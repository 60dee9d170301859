"""What the decorator times, what it remembers, and the modes."""

import csv
import gc
import gzip
import threading
import time
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from statistics import geometric_mean

import pytest
import torch
import triton
import triton.language as tl
from helpers import FIXTURES, run_python
from user_kernels import (
    Judge,
    add_one,
    blocks,
    cover,
    double,
    ramp,
    script,
    warnings,
    winner,
    zeros,
)

import tilewright

pytestmark = pytest.mark.private_api

SIZES = (8, 16, 32, 64, 128, 256, 512, 1024)


def test_results_persist_and_adding_one_config_times_one():
    judge = Judge()
    runs = [blocks(16, 32), blocks(32, 16), blocks(8, 16, 32), blocks(8, 16, 32, 64), blocks(8, 16)]
    kernels = [judge.tuned(double, configs) for configs in runs]
    assert [judge.double(kernel) for kernel in kernels] == [[16, 32], [], [8], [64], []]
    assert list(map(winner, kernels)) == [32, 32, 32, 64, 16]


def test_cache_results_false_writes_nothing_and_forgets_with_the_cache(store):
    judge = Judge()
    kernel = judge.tuned(double, blocks(16, 32), cache_results=False)
    judge.double(kernel)
    kernel.cache.clear()
    assert judge.double(kernel) == [16, 32] and not store.exists()


@pytest.mark.parametrize("damage", [b"", b'{"format": 2, "key"', b"\xc3\x28", b'{"format": 99}'])
def test_a_bad_entry_is_a_miss_and_one_warning(store, caplog, damage):
    judge = Judge()
    judge.double(judge.tuned(double, blocks(16, 32)))
    (entry,) = store.rglob("*.json")
    entry.write_bytes(damage)
    assert judge.double(judge.tuned(double, blocks(16, 32))) == [16, 32]
    assert len(warnings(caplog)) == 1


def test_a_store_that_cannot_be_written_is_one_warning(store, caplog):
    store.write_text("a file is in the way")
    judge = Judge()
    kernel = judge.tuned(double, blocks(16, 32))
    assert judge.double(kernel, 100) and judge.double(kernel, 9000) and len(warnings(caplog)) == 1


HELPED = """
AMOUNT = tl.constexpr({amount})

@triton.jit
def helper(values):
    return values {sign} AMOUNT

@triton.jit
def kernel(x, n, BLOCK: tl.constexpr):
    tl.store(x, helper(tl.load(x)))
"""


def test_an_edited_helper_or_constant_is_a_miss_and_a_moved_kernel_is_not(tmp_path):
    judge, counts = Judge(), []
    for number, (sign, amount) in enumerate([("+", 1), ("+", 1), ("-", 1), ("-", 2)]):
        text = "\n" * number + HELPED.format(sign=sign, amount=amount)
        spec = spec_from_file_location("helped", script(tmp_path, text, f"helped{number}.py"))
        spec.loader.exec_module(module := module_from_spec(spec))
        judge.tuned(module.kernel, blocks(16, 32))[judge.grid(1)](x := zeros(1), 1)
        counts.append(len(judge.judged))
        assert x.item() == int(f"{sign}{amount}")
    assert counts == [2, 2, 4, 6]


@pytest.mark.oldest_only
def test_finished_trials_survive_a_kill(tmp_path):
    path = script(
        tmp_path,
        """
        import os
        def score(block):
            print(block, flush=True)
            if len(judge.judged) == int(sys.argv[1]):
                os._exit(9)
            return block
        judge = Judge(score)
        judge.double(judge.tuned(double, blocks(8, 16, 32, 64, 128)))
        """,
    )
    killed, resumed = (run_python(path, limit).stdout.split() for limit in ("3", "9"))
    assert (len(killed), len(resumed)) == (3, 3) and set(killed) & set(resumed) == {killed[-1]}


def test_nearby_sizes_shorten_the_search_and_it_follows_a_moving_optimum():
    judge = Judge(lambda block: 1 + abs(SIZES.index(block) - 2))
    kernel = judge.tuned(double, blocks(*SIZES))
    assert len(judge.double(kernel, 100)) == 8
    assert len(judge.double(kernel, 101)) <= 5 and winner(kernel) == 32
    judge.score = lambda block: 1 + abs(SIZES.index(block) - 4)
    judge.double(kernel, 102)
    assert winner(kernel) == 128
    with tilewright.settings(effort="exhaustive"):
        assert len(judge.double(kernel, 103)) == 8


@pytest.mark.parametrize("cache_results", [None, False])
def test_a_bucket_is_tuned_once_and_the_pruner_sees_each_size(cache_results):
    def fitting(configs, named_args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] <= named_args["n"] // 3]

    judge, pruning = Judge(), {"early_config_prune": fitting}
    options = {"bucket": {"n": "pow2"}, "prune_configs_by": pruning, "cache_results": cache_results}
    kernel = judge.tuned(double, blocks(8, 16, 32), **options)
    judged = [(judge.double(kernel, n), winner(kernel)) for n in (128, 100, 70, 127)]
    assert judged == [([8, 16, 32], 32), ([], 32), ([], 16), ([], 32)]
    assert judge.double(kernel, 129)


def test_limits_on_trials_and_time():
    judge = Judge()
    assert len(judge.double(judge.tuned(double, blocks(*SIZES), max_trials=3), 10)) == 3
    judge.score = lambda block: time.sleep(0.3) or 1
    assert len(judge.double(judge.tuned(double, blocks(*SIZES), time_budget_s=0.2), 999)) == 1


@triton.jit
def idle(M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="a replay, which would compile in vain")
@pytest.mark.parametrize("card", ["h100", "h200"])
def test_24_trials_of_452_come_close_to_the_best(card):
    times_us = defaultdict(dict)
    with gzip.open(FIXTURES / "sweeps" / f"{card}_plain_gemm.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            if row["kernel"] == "pointer":
                tile = {name: int(row[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K")}
                config = triton.Config(tile, int(row["num_warps"]), int(row["num_stages"]))
                times_us[tuple(int(row[axis]) for axis in "MNK")][config] = float(row["time_us"])
    launched, shares = [], []

    def note(args, reset_only=False):
        tile = {name: args[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K")}
        launched.append(triton.Config(tile, args["num_warps"], args["num_stages"]))

    def replay(call, quantiles):
        call()
        return [times[launched[-1]] / 1000]

    configs, key = list(next(iter(times_us.values()))), ["M", "N", "K"]
    kernel = tilewright.autotune(configs, key, pre_hook=note, do_bench=replay, max_trials=24)(idle)
    for shape, times in times_us.items():
        launched.clear()
        kernel[(1,)](*shape)
        assert len(set(launched)) == 24
        shares.append(min(times.values()) / times[kernel.best_config])
    assert len(configs) == 452 and geometric_mean(shares) >= 0.97


def test_two_threads_make_one_search():
    judge, barrier = Judge(), threading.Barrier(2)
    kernel = judge.tuned(add_one, blocks(16, 32), cache_results=False)

    def enter(x):
        barrier.wait()
        kernel[judge.grid(100)](x, 100)
        return x

    with ThreadPoolExecutor(2) as threads:
        assert all((x == 1).all() for x in threads.map(enter, [zeros(100), zeros(100)]))
    assert len(judge.judged) == 2


@pytest.mark.oldest_only
def test_ranks_that_share_a_store_end_on_one_winner(tmp_path):
    path = script(
        tmp_path,
        f"""
        import time
        from tilewright._core.store import turn
        turn.STALL_S = 1.0  # after which the second stops waiting, and searches too
        def score(block):
            Path({str(tmp_path)!r}, sys.argv[1] + ".searching").touch()
            while len(list(Path({str(tmp_path)!r}).glob("*.searching"))) < 2:
                time.sleep(0.01)
            return 1 + (block != int(sys.argv[1]))
        judge = Judge(score)
        judge.double(kernel := judge.tuned(double, blocks(16, 32)))
        print(winner(kernel))
        """,
    )
    with ThreadPoolExecutor(2) as threads:
        picks = {done.stdout for done in threads.map(run_python, [path] * 2, ["16", "32"])}
    assert picks in ({"16\n"}, {"32\n"})


def test_a_tie_goes_to_the_config_listed_first():
    judge = Judge(lambda block: 1)
    judge.double(kernel := judge.tuned(double, blocks(32, 16, 64)))
    assert winner(kernel) == 32


def test_predict_takes_the_nearest_size_and_is_not_remembered_as_measured():
    judge = Judge()
    kernel = judge.tuned(double, blocks(16, 32, 64))
    judge.double(kernel, 1000)
    judge.score = {16: 2, 32: 1, 64: 2}.get
    judge.double(kernel, 50)
    with tilewright.settings(mode="predict"):
        assert [(judge.double(kernel, n), winner(kernel)) for n in (60, 900)] == [
            ([], 32),
            ([], 64),
        ]
    assert judge.double(kernel, 60)


def test_frozen_names_the_field_that_differs():
    judge = Judge()
    judge.double(judge.tuned(double, blocks(16, 32)))
    kernel = judge.tuned(double, blocks(16, 32))
    with tilewright.settings(mode="frozen"):
        assert judge.double(kernel) == []
        with pytest.raises(tilewright.NotTunedError, match=r"arguments.n \(100 there, 7 here\)$"):
            judge.double(kernel, 7)
        with pytest.raises(tilewright.NotTunedError, match=r"dtypes\.x"):
            kernel[cover(100)](ramp(100).half(), zeros(100), 100)
        with pytest.raises(tilewright.NotTunedError, match="other configs"):
            judge.double(judge.tuned(double, blocks(16, 64)))


def test_background_guesses_first_and_a_later_call_switches():
    judge, deadline = Judge(), time.monotonic() + 120
    kernel = judge.tuned(double, blocks(16, 32, 64))
    with tilewright.settings(mode="background"):
        assert judge.double(kernel) == [] and winner(kernel) == 16
        while not judge.double(kernel):
            assert time.monotonic() < deadline
    assert winner(kernel) == 64 and len(kernel.cache) == 1


@pytest.mark.gpu
def test_a_first_call_during_capture_is_a_guess(store):
    kernel, x = tilewright.autotune(blocks(2048, 4096), ["n"])(add_one), zeros(100)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[cover(100)](x, 100)
    graph.replay()
    assert (x == 1).all() and not kernel.cache and not list(store.rglob("*.json"))
    kernel[cover(100)](x, 100)
    assert (x == 2).all() and len(kernel.cache) == 1


@pytest.mark.oldest_only
def test_memory_does_not_grow_with_calls_and_many_keys_stay_quick():
    @triton.jit
    def nothing(x, n, BLOCK: tl.constexpr):
        pass

    judge, x = Judge(), zeros(1)
    kernel = judge.tuned(nothing, blocks(16, 32), bucket={"n": lambda n: 0}, cache_results=False)
    launch = kernel[judge.grid(programs=1)]

    def quickest_s():
        starts = [(launch(x, 0), time.perf_counter())[1] for _ in range(200)]
        return min(b - a for a, b in pairwise(starts))

    few_s = quickest_s()
    for n in range(10_000):
        launch(x, n)
    assert len(kernel.cache) == 10_000 and quickest_s() < 3 * few_s
    tracemalloc.start()
    for _ in range(1000):
        launch(zeros(1), 0)
    gc.collect()
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 30_000
