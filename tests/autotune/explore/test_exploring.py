"""Exploring finds configs beyond the author's, and none of them can do harm."""

import json
import time

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, run_python
from user_kernels import (
    Judge,
    add_one,
    add_through_table,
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
from tilewright._autotune.explore import table
from tilewright._core.counts import COUNTS
from tilewright._gpu.timer import HostTimer
from tilewright._tuner import isolation


@triton.jit
def unmasked(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n, 1.0))


@triton.jit
def planted(x, out, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = 2 * tl.load(x + at, at < n)
    if BLOCK == 64:
        if FAULT == "wrong":
            value *= 1 + (at == 5)
        if FAULT == "skips":
            at += n * (at % 2)
        if FAULT == "crashes":
            tl.store(out + (1 << 40), 1.0)
        if FAULT == "endless":
            while tl.load(x, volatile=True) > 0:
                tl.store(out, 0.0)
        tl.static_assert(FAULT != "refused")
    tl.store(out + at, value, at < n)


@triton.jit
def by_warps(x, out, n, BLOCK: tl.constexpr, num_warps: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, (2 + (num_warps == 8)) * tl.load(x + at, at < n), at < n)


@pytest.fixture(autouse=True)
def new_program(monkeypatch):
    monkeypatch.setattr(table, "_rows", [])


def best_at(size):
    return Judge(lambda block: 1 + max(block / size, size / block))


def doubles(kernel, grid, n, *more, **keywords):
    x, pool = ramp(n), zeros(4 * n)
    kernel[grid](x, pool[:n], n, *more, **keywords)
    assert torch.equal(pool[:n], 2 * x) and not pool[n:].any()
    return winner(kernel)


def searches_in(work):
    before = COUNTS.searches
    work()
    return COUNTS.searches - before


def test_one_config_is_enough_and_the_result_is_stored():
    judge = best_at(128)
    first, second = (judge.tuned(double, blocks(16), explore=True) for _ in range(2))
    assert {16, 32, 64, 128, 256} <= set(judge.double(first, 1000)) and winner(first) == 128
    assert not judge.double(first, 1000)
    assert not judge.double(second, 1000) and winner(second) == 128


def test_nothing_is_invented_unless_asked():
    judge = best_at(128)
    assert judge.double(judge.tuned(double, blocks(16, 32))) == [16, 32]
    with tilewright.settings(explore=True):
        assert judge.double(judge.tuned(double, blocks(8, 32), explore=False)) == [8]


def test_the_setting_changes_only_the_tiles_that_the_list_varies():
    judge = best_at(128)
    fixed, varied = judge.tuned(double, blocks(16)), judge.tuned(double, blocks(16, 32))
    with tilewright.settings(explore=True):
        assert set(judge.double(fixed, 1000)) == {16}
        judge.double(varied, 1000)
    assert winner(varied) == 128
    assert not judge.double(varied, 1000) and winner(varied) == 32


@pytest.mark.parametrize(("others_ms", "block"), [(0, 512), (10, 512), (1000, 64)])
def test_a_kernel_with_little_of_its_programs_time_gets_one_step(others_ms, block):
    table.new_row("another", "nothing").after_us = 1e3 * others_ms
    judge = best_at(512)
    with tilewright.settings(explore=True):
        judge.double(kernel := judge.tuned(double, blocks(16, 32)), 1000)
    assert winner(kernel) == block


def test_the_authors_pruner_holds_for_invented_configs():
    judge = best_at(512)

    def prune(configs, named, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= 64]

    kernel = judge.tuned(
        double, blocks(16), explore=True, prune_configs_by={"early_config_prune": prune}
    )
    assert max(judge.double(kernel, 1000)) == winner(kernel) == 64


def test_the_pruner_is_asked_again_at_each_size():
    judge = best_at(64)

    def prune(configs, named, **_):
        return [c for c in configs if c.kwargs["BLOCK"] == 16 or named["n"] == 256]

    pruner = {"early_config_prune": prune}
    kernel = judge.tuned(double, blocks(16), key=(), explore=True, prune_configs_by=pruner)
    assert [doubles(kernel, judge.grid(n), n) for n in (256, 320)] == [64, 16]


def test_memory_is_updated_once():
    judge, x = best_at(64), ramp(300)
    kernel = judge.tuned(add_one, blocks(16), explore=True)
    kernel[judge.grid(300)](x, 300)
    assert torch.equal(x, ramp(300) + 1) and winner(kernel) == 64


@pytest.mark.parametrize("fault", ["wrong", "skips", "crashes", "endless", "refused"])
def test_a_faulty_tile_costs_only_itself_and_prints_nothing(fault, monkeypatch, caplog, capfd):
    monkeypatch.setattr(isolation, "HANG_S", 1)  # in the interpreter, which forks
    judge = Judge()
    kernel = judge.tuned(planted, blocks(16), explore=True)
    assert doubles(kernel, judge.grid(100), 100, fault) == 32
    assert not warnings(caplog) and capfd.readouterr() == ("", "")


def test_a_right_answer_left_in_the_output_hides_nothing():
    judge, x = Judge(), ramp(100)
    kernel = judge.tuned(planted, blocks(32), explore=True)
    kernel[judge.grid(100)](x, 2 * x, 100, "skips")
    assert doubles(kernel, judge.grid(100), 100, "skips") == 32


def test_inputs_of_zeros_prove_no_tile():
    judge = Judge()
    kernel = judge.tuned(double, blocks(16), explore=True)
    kernel[judge.grid(programs=8)](zeros(128), ramp(128), 128)
    assert winner(kernel) == 16


@pytest.mark.parametrize("is_view", [False, True])
def test_a_tile_that_writes_past_the_end_loses_though_its_results_agree(is_view):
    judge, x = Judge(), ramp(96)
    out = zeros(400)[:96] if is_view else zeros(96)
    kernel = judge.tuned(unmasked, blocks(16), explore=True)
    kernel[judge.grid(96)](x, out, 96)
    assert winner(kernel) == 32 and torch.equal(out, 2 * x)


def test_a_warp_count_that_is_wrong_loses():
    seen = []

    def grid(values):
        seen.append(values["num_warps"])
        return (4,)

    def do_bench(call, quantiles):
        call()
        return [0.1 if seen[-1] == 8 else 1 / seen[-1]] * 3

    kernel = tilewright.autotune(blocks(32), ["n"], do_bench=do_bench)(by_warps)
    with tilewright.settings(explore=True):
        doubles(kernel, grid, 100)
    assert 8 in seen and kernel.best_config.num_warps == 32


@pytest.mark.parametrize("mode", ["tune", "predict", "background", "frozen", "serve"])
def test_a_changed_tile_runs_only_at_sizes_where_it_has_been_checked(mode):
    judge = best_at(64)
    kernel = judge.tuned(unmasked, blocks(16), key=(), explore=True)
    assert doubles(kernel, judge.grid(256), 256) == 64
    later = judge.tuned(unmasked, blocks(16), key=(), explore=True)
    with tilewright.settings(mode=mode):
        for each in (kernel, later):
            assert doubles(each, judge.grid(272), 272) == 16
            assert doubles(each, judge.grid(256), 256) == 64
            assert doubles(each, judge.grid(320), 320) == (64 if mode == "tune" else 16)


def test_a_size_that_only_the_grid_knows_counts_too():
    judge, x = best_at(64), ramp(256)
    kernel = judge.tuned(double, blocks(16), explore=True)
    for n, expected in ((256, 64), (80, 16)):
        out = zeros(256)
        kernel[judge.grid(n)](x, out, 256)
        assert winner(kernel) == expected and torch.equal(out[:n], 2 * x[:n]) and not out[n:].any()


def test_sizes_that_never_stop_changing_stop_being_checked():
    judge = best_at(32)
    kernel = judge.tuned(double, blocks(16), key=(), explore=True)
    assert searches_in(lambda: [judge.double(kernel, n) for n in range(130, 150)]) == 1 + 8
    assert winner(kernel) == 16


@pytest.mark.parametrize("explore", [True, None])
def test_a_calls_launch_option_is_the_start(explore):
    judge = Judge(lambda block: 1)
    kernel = judge.tuned(double, blocks(16, 32), explore=explore)
    for warps in (2, 8, 2):
        doubles(kernel, judge.grid(100), 100, num_warps=warps)
        assert kernel.best_config.num_warps == warps


def test_deterministic_mode_runs_the_authors_config():
    judge = best_at(64)
    kernel = judge.tuned(double, blocks(16), explore=True)
    judge.double(kernel)
    torch.use_deterministic_algorithms(True)
    try:
        assert not judge.double(kernel) and winner(kernel) == 16
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_bundle_ships_what_was_explored_and_the_commands_read_it(command, tmp_path, store):
    judge, bundle = best_at(64), tmp_path / "bundle.jsonl"
    judge.double(judge.tuned(double, blocks(16), explore=True))
    for line in (f"cache export {bundle}", "cache list", f"report -o {tmp_path}/report.html"):
        status, _, error = command(line)
        assert status == 0, error
    kernel = judge.tuned(double, blocks(16), explore=True)
    with tilewright.settings(mode="frozen", bundle=bundle, store=tmp_path / "other"):
        assert not judge.double(kernel) and winner(kernel) == 64


def test_a_function_is_explored_and_checked(monkeypatch):
    monkeypatch.setattr(HostTimer, "clock", time.thread_time)  # which a busy host does not slow
    x = ramp(64)

    def work(config):
        out = torch.empty_like(x)
        for _ in range(64 // config["STEP"]):
            double[(1,)](x, out, 64, 64)
        return out + (config["STEP"] > 16)

    configs = [{"STEP": 2}, {"STEP": 4}]
    results = [tilewright.tune(work, configs, key={"n": 64}, explore=True) for _ in range(2)]
    assert [(r.best, r.source) for r in results] == [
        ({"STEP": 16}, "measured"),
        ({"STEP": 16}, "stored"),
    ]
    statuses = {trial.config["STEP"]: trial.status for trial in results[0].trials}
    assert statuses == {2: "ok", 4: "ok", 8: "ok", 16: "ok", 32: "wrong"}
    assert str(results[0]).splitlines()[2].split()[0] == "16"


def test_explore_must_be_a_truth_value(monkeypatch):
    with pytest.raises(tilewright.ArgumentError, match="explore must be True"):
        tilewright.autotune(blocks(16), ["n"], explore="no")(double)
    monkeypatch.setenv("TILEWRIGHT_EXPLORE", "maybe")
    with pytest.raises(tilewright.ArgumentError, match="TILEWRIGHT_EXPLORE must be one of"):
        tilewright.autotune(blocks(16), ["n"])(double)[cover(9)](ramp(9), zeros(9), 9)


BARE = """
from tilewright._core.counts import COUNTS

x, table = zeros(2**20 if WHERE.type == "cuda" else 64), zeros(1, dtype=torch.int64)
for _ in range(3):
    add_one[cover(len(x))](x, len(x), BLOCK=64, num_warps=2)
heuristic = triton.heuristics({"BLOCK": lambda given: 64})(double)
heuristic[cover(len(x))](x, out := torch.empty_like(x), len(x))
assert (x == 3).all() and (out == 6).all()
print(COUNTS.searches)
"""


def test_run_explores_kernels_with_no_autotuner_and_ends_with_a_table(tmp_path):
    path = script(tmp_path, BARE)
    plain = run_python("-m", "tilewright", "run", path)
    assert (plain.stdout, plain.stderr) == ("0\n", "")
    for searches in (2, 0):
        done = run_python("-m", "tilewright", "run", "--explore", path)
        assert done.stdout == f"{searches}\n", done.stderr
        rows = {line.split()[0]: line.split()[1] for line in done.stderr.splitlines()[3:]}
        assert rows == {"add_one": "3", "double": "1", "total": "4"}


RECORDED = """
from tilewright._core.counts import COUNTS

grown = tilewright.autotune(blocks(16, 32), ["n"])(double)
x = ramp(2**20 if WHERE.type == "cuda" else 512)
grown[cover(len(x))](x, out := torch.empty_like(x), len(x))
add_one[cover(len(x))](x, len(x), BLOCK=64, num_warps=2)
add_one[(1,)](zeros(64, dtype=torch.int32), 64, BLOCK=64)
assert torch.equal(out, 2 * (x - 1))
print(winner(grown), COUNTS.searches)
"""


def test_a_recorded_program_is_explored_ahead(tmp_path):
    path, workload = script(tmp_path, RECORDED), str(tmp_path / "work.jsonl")
    run = ("-m", "tilewright", "run", "--explore")
    done = run_python(*run, "--record", workload, path, TILEWRIGHT_MODE="predict")
    assert done.stdout == "16 0\n", done.stderr
    done = run_python("-m", "tilewright", "tune", workload, "--json")
    grown, plain, of_integers = json.loads(done.stdout)["problems"]
    assert (grown["source"], plain["source"]) == ("measured", "measured"), done.stdout
    assert of_integers["source"] == "skipped" and "in its program" in of_integers["note"]
    assert grown["choice"]["params"]["BLOCK"] > 32
    done = run_python(*run, path, TILEWRIGHT_MODE="frozen")
    assert done.stdout == f"{grown['choice']['params']['BLOCK']} 0\n", done.stderr
    assert done.stderr.count("not explored") == 1


COMPILED = """
import json
from tilewright._triton.effects import is_self_contained

@triton.jit
def reaching(x, HOW: tl.constexpr):
    if HOW == "prints":
        tl.device_print("x", tl.load(x))
    if HOW == "polls":
        while tl.load(x, volatile=True) == 0:
            pass
    if HOW == "locks":
        while tl.atomic_cas(x, 0, 1) == 1:
            pass
    tl.atomic_add(x, 1, scope="sys" if HOW == "signals" else "gpu")

ways = ["adds", "prints", "polls", "locks", "signals"]
kernels = {how: reaching.warmup(torch.int32, how, grid=(1,)) for how in ways}
print(json.dumps([how for how in ways if is_self_contained(kernels[how])]))
"""


def test_only_a_kernel_that_keeps_to_itself_is_launched_again_unasked(tmp_path):
    done = run_python(script(tmp_path, COMPILED, compiles=True))
    assert json.loads(done.stdout or "null") == ["adds"], done.stderr


PRESET = """
import json
from tilewright._autotune.binding import launch_with

x, keywords = ramp(4096), {"BLOCK": 4096, "num_warps": 2}
args = (x, out := zeros(4096), 4096)
launch = launch_with(double, len(args), keywords, {"num_warps": 8, "maxnreg": 40})
turns = [(launch((1,), args, keywords), double[(1,)](*args, **keywords)) for _ in range(2)]
assert turns[0] == turns[1]
print(json.dumps([[".maxnreg 40" in k.asm["ptx"], k.metadata.num_warps] for k in turns[0]]))
"""


@pytest.mark.private_api
def test_explored_options_reach_the_compiler_and_not_the_kernels_other_launches(tmp_path):
    done = run_python(script(tmp_path, PRESET, compiles=True))
    assert json.loads(done.stdout or "null") == [[True, 8], [False, 2]], done.stderr


TRACED = """
tilewright.install()
heuristic = triton.heuristics({"BLOCK": lambda given: 64})(double)
graphs = []

@torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: ()))
def both(x, out):
    heuristic[(1,)](x, out, 64)
    double[(1,)](out, x, 64, 64)

with tilewright.settings(explore=True):
    both(ramp(64), zeros(64))
print(graphs[0].code.count("triton_kernel_wrapper_mutation("))
"""


@pytest.mark.gpu
def test_a_trace_still_records_kernels_that_have_no_autotuner(tmp_path):
    done = run_python(script(tmp_path, TRACED))
    assert done.stdout == "2\n", done.stderr


@pytest.mark.gpu
def test_a_kernel_that_follows_addresses_is_left_alone():
    x = zeros(64)
    table = torch.tensor([x.data_ptr()], device=WHERE)
    kernel = tilewright.autotune(blocks(64), ["n"], explore=True)(add_through_table)
    assert not searches_in(lambda: kernel[(1,)](table, 64)) and (x == 1).all()


@pytest.mark.gpu
def test_a_capture_explores_nothing_and_replays_what_was_explored():
    judge, x, out = best_at(64), ramp(256), zeros(256)
    kernel = judge.tuned(double, blocks(16), explore=True)
    double[(16,)](x, out, 256, **blocks(16)[0].all_kwargs())
    for expected in (16, 64):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel[judge.grid(256)](x, out, 256)
        out.zero_()
        graph.replay()
        assert winner(kernel) == expected and torch.equal(out, 2 * x)
        judge.double(kernel, 256)
