"""What libraries rely on in triton.autotune."""

import gc
import inspect
import re
import weakref
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import fresh_cache, run_and_get_code
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench as stock_do_bench
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import (
    Judge,
    add_one,
    atomic_sum,
    blocks,
    cover,
    double,
    ramp,
    warnings,
    winner,
    zeros,
)

import tilewright

pytestmark = pytest.mark.private_api


def test_the_signature_starts_with_tritons():
    ours, stock = (inspect.signature(f).parameters for f in (tilewright.autotune, triton.autotune))
    assert list(ours)[: len(stock)] == list(stock)


def test_cache_best_config_and_fn_are_stocks():
    judge, configs = Judge(), blocks(16, 32)
    kernel = judge.tuned(double, configs)
    assert isinstance(kernel, Autotuner) and kernel.fn is double
    assert not kernel.user_defined_pre_hook and not kernel.user_defined_post_hook
    assert judge.double(kernel) == [16, 32]
    key = (100, "torch.float32", "torch.float32")
    assert kernel.cache == {key: configs[1]} and kernel.best_config is configs[1]
    assert kernel.configs_timings[configs[0]][0] == pytest.approx(1 / 16)

    judge.score = float
    judge.double(kernel, n=50)
    assert winner(kernel) == 16
    assert judge.double(kernel) == [] and winner(kernel) == 32
    kernel.cache[key] = triton.Config({"BLOCK": 64})
    assert judge.double(kernel) == [] and winner(kernel) == 64


def test_keywords_in_any_order_are_one_entry():
    judge = Judge()
    kernel, x, out = judge.tuned(double, blocks(16, 32), cache_results=False), ramp(9), zeros(9)
    kernel[judge.grid(9)](x.half(), out, 9)
    kernel[judge.grid(9)](n=9, out=out, x=x.half())
    assert list(kernel.cache) == [(9, "torch.float16", "torch.float32")] and len(judge.judged) == 2


@triton.jit
def copy_first(pair, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(pair[0] + at, at < n), at < n)


@pytest.mark.parametrize("key", ["n", "out", "pair"])
def test_a_warm_launch_tells_types_apart_and_holds_no_tensor(key):
    judge = Judge()
    kernel, seen = judge.tuned(copy_first, blocks(16, 32), key=[key]), []
    for dtype in (torch.float32, torch.float16) * 2:
        x, out = ramp(9), zeros(9, dtype=dtype)
        kernel[judge.grid(9)]((x, x), out, 9)
        seen += [weakref.ref(x), weakref.ref(out)]
    del x, out
    gc.collect()
    assert [entry[1:] for entry in kernel.cache] == [("torch.float32",), ("torch.float16",)]
    assert all(tensor() is None for tensor in seen)


def test_a_reinterpreted_tensor_in_the_key_stands_for_its_shape():
    judge = Judge()
    kernel = judge.tuned(double, blocks(16, 32), key=["x"])
    for _ in range(2):
        x, out = triton.reinterpret(ramp(9).view(torch.int32), tl.float32), zeros(9)
        kernel[judge.grid(9)](x, out, 9)
        assert torch.equal(out, 2 * ramp(9))
    assert [entry[0] for entry in kernel.cache] == [(9,)]


@pytest.mark.parametrize("in_place", [False, True])
def test_changing_configs_drops_the_winner(in_place):
    judge = Judge()
    kernel = judge.tuned(double, blocks(16, 32))
    judge.double(kernel)
    if in_place:
        kernel.configs += blocks(64)
    else:
        kernel.configs = blocks(8, 16)
    assert judge.double(kernel) == [64 if in_place else 8]
    assert winner(kernel) == (64 if in_place else 16)


def test_a_key_that_names_no_argument_gets_a_warning(caplog):
    judge = Judge()
    judge.double(judge.tuned(double, blocks(16, 32), key=["m"]))
    assert len(warnings(caplog)) == 1 and "'m'" in caplog.text


@triton.jit
def fill(out, n, OUTER: tl.constexpr, INNER: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, OUTER + INNER // BLOCK, at < n)


def test_heuristics_sit_on_either_side():
    judge, out = Judge(), zeros(40)
    inner = triton.heuristics({"INNER": lambda values: 3 * values["BLOCK"]})(fill)
    tuned = judge.tuned(inner, blocks(16, 32), key=["OUTER"])
    triton.heuristics({"OUTER": lambda values: 10 * values["n"]})(tuned)[judge.grid(40)](out, 40)
    assert (out == 403).all() and list(tuned.cache) == [(400, "torch.float32")]


def test_a_pruner_may_be_a_generator_that_invents_configs():
    hooked, seen, judge = [], [], Judge()

    def invent(configs, named_args, **kwargs):
        seen.append((set(named_args), kwargs["n"]))
        for size in (8, 64):
            yield triton.Config({"BLOCK": size}, pre_hook=lambda args: hooked.append(args["BLOCK"]))

    for _ in range(2):  # the second time from the store, which must find the fresh hook
        kernel = judge.tuned(
            double, blocks(16, 32), prune_configs_by={"early_config_prune": invent}
        )
        hooked.clear()
        kernel[judge.grid(9)](ramp(9), zeros(9), n=9)
    assert sorted(judge.judged) == [8, 64] and hooked == [64] and seen == [({"x", "out"}, 9)] * 2


@pytest.mark.parametrize(("top_k", "judged"), [(0.1, []), (2, [16, 32])])
def test_perf_model_sees_every_argument_and_leaves_at_least_one(top_k, judged):
    judge = Judge()

    def model(x, out, n, BLOCK, num_warps, num_stages, **rest):
        return BLOCK

    pruning = {"perf_model": model, "top_k": top_k}
    kernel = judge.tuned(double, blocks(64, 32, 16), prune_configs_by=pruning)
    assert judge.double(kernel) == judged and winner(kernel) == max(judged, default=16)


@triton.jit
def copy_tiles(source, target, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK
    tile = source.load([row, 0])
    tl.static_assert(tile.shape[0] == BLOCK)
    target.store([row, 0], tile + target.load([row, 0]))


def test_a_configs_hook_shapes_descriptors_before_it_is_compiled():
    def shape(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"], 16]

    x, out = ramp(64 * 16).view(64, 16), zeros(64, 16)
    kernel = tilewright.autotune(blocks(8, 16, 32, pre_hook=shape), [])(copy_tiles)
    kernel[cover(64)](*(TensorDescriptor.from_tensor(t, [1, 16]) for t in (x, out)))
    assert torch.equal(out, x) and len(kernel.configs_timings) == 3
    assert all(times[0] < float("inf") for times in kernel.configs_timings.values())


def test_hooks_pair_up_around_trials_and_results_persist_only_on_request():
    events, judge = [], Judge()
    hooks = {
        "pre_hook": lambda args, reset_only=False: events.append("reset" if reset_only else "pre"),
        "post_hook": lambda args, exception: events.append(exception or "post"),
    }
    configs = blocks(16, 32, pre_hook=lambda args: events.append("config"))
    judge.double(judge.tuned(double, configs, **hooks))
    assert events == ["config", "pre", "post"] * (len(events) // 3) + ["reset", "config"]
    again = [
        judge.double(judge.tuned(double, configs, cache_results=c, **hooks))
        for c in (None, True, True)
    ]
    assert again == [[16, 32], [16, 32], []]


@triton.jit
def square(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(16):
        total = tl.dot(tl.load(x + at + 16 * step), tl.load(x + at + 32 * step), total)
    tl.store(out, tl.max(total) / BLOCK)


@pytest.mark.gpu
def test_a_config_over_a_limit_reaches_post_hook_as_tritons_error():
    seen, out = [], zeros(1)
    configs = [*blocks(32), *blocks(128, num_stages=6, num_warps=8), *blocks(32, num_warps=64)]
    kernel = tilewright.autotune(configs, [], post_hook=lambda a, exception: seen.append(exception))
    kernel(square)[(1,)](torch.ones(2**15, device=WHERE, dtype=torch.half), out)
    limits = [error.name for error in seen if isinstance(error, OutOfResources)]
    assert sorted(limits) == ["shared memory", "threads"] and out.item() == 16


def test_reset_to_zero_zeroes_a_keys_first_call_with_or_without_the_store():
    for _ in range(2):
        kernel = tilewright.autotune(blocks(16, 32), ["n"], reset_to_zero=["total"])(atomic_sum)
        total = zeros(1) + 7
        kernel[cover(100)](ramp(100), total, 100)
        assert total.item() == 5050


@pytest.mark.parametrize(
    "score", [lambda b: -b, lambda b: 5000 - b / 64, {8: float("nan"), 16: 1, 32: 0}.get]
)
def test_any_score_ranks(score):
    judge = Judge(score)
    kernel = judge.tuned(double, blocks(8, 16, 32))
    judge.double(kernel)
    assert winner(kernel) == 32


@pytest.mark.parametrize("wrapper", ["lambda", "partial", "attribute"])
def test_a_wrapper_of_the_stock_benchmarker_gets_our_short_timing(wrapper):
    """Without a GPU the stock one cannot run at all. With one, it launches hundreds of times."""
    wrappers = {
        "lambda": lambda call, quantiles: stock_do_bench(call, 500, 9000, None, quantiles),
        "partial": partial(stock_do_bench, rep=9000),
        "attribute": lambda call, quantiles: triton.testing.do_bench(call, rep=9000),
    }
    code, x = stock_do_bench.__code__, zeros(64)
    kernel = tilewright.autotune(blocks(16, 32), ["n"], do_bench=wrappers[wrapper])(add_one)
    kernel[cover(64)](x, 64)
    assert (x == 1).all() and kernel.bench_time < 18 and stock_do_bench.__code__ is code


@pytest.mark.gpu
@pytest.mark.alone
def test_a_wrapper_that_changes_the_answer_is_the_judge():
    def slowest_wins(call, quantiles):
        return [-stock_do_bench(call, 1, 2)]

    kernel = tilewright.autotune(blocks(16, 1024), ["n"], do_bench=slowest_wins)(add_one)
    kernel[cover(2**22)](x := zeros(2**22), 2**22)
    assert winner(kernel) == 16 and (x == 1).all()


@pytest.mark.gpu
def test_a_cuda_graph_timer_can_capture_the_call():
    timer = partial(triton.testing.do_bench_cudagraph, rep=1)
    tune = tilewright.autotune(blocks(16, 1024), ["n"], restore_value=["x"], do_bench=timer)
    kernel = tune(add_one)
    kernel[cover(2**22)](x := zeros(2**22), 2**22)
    assert winner(kernel) == 1024 and (x == 1).all()


def test_warmup_launches_and_chooses_nothing():
    kernel, x = tilewright.autotune(blocks(16, 32), ["n"])(add_one), zeros(8)
    assert len(kernel.warmup(x, 8, grid=(1,))) == len(kernel.warmup(torch.half, 8, grid=(1,))) == 2
    triton.heuristics({})(kernel).warmup(torch.float32, 8, grid=(1,))
    assert not x.any() and not kernel.cache


def step_with(kernel):
    def step(x):
        kernel[lambda values: (triton.cdiv(500, values["BLOCK"]),)](x, 500)
        return x * 2

    return step


def test_dynamo_steps_around_a_launch_that_it_cannot_record(new_compiler):
    kernel = tilewright.autotune(blocks(64, 128), ["n"], pre_hook=lambda *_, **__: None)(add_one)
    counter, x = CompileCounter(), zeros(500)
    assert (torch.compile(step_with(kernel), backend=counter)(x) == 2).all() and (x == 1).all()
    assert counter.op_count <= 1 and len(kernel.cache) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "tilewright"])
def test_an_in_place_kernel_traces_in_torch_compile(backend, new_compiler):
    step, x = step_with(tilewright.autotune(blocks(64, 128), ["n"])(add_one)), zeros(500)
    assert (torch.compile(step, fullgraph=True, backend=backend)(x) == 2).all() and (x == 1).all()


@triton.jit
def add_by_descriptor(values):
    at = tl.program_id(0) * 64
    values.store([at], values.load([at]) + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "tilewright"])
def test_a_kernel_that_writes_through_a_descriptor_writes_once_in_a_graph(backend, new_compiler):
    kernel = tilewright.autotune(tilewright.space(num_warps=[1, 2, 4]), [])(add_by_descriptor)

    def step(x):
        kernel[(8,)](TensorDescriptor.from_tensor(x, [64]))
        return x * 2

    with fresh_cache():  # where a config that Inductor has picked before would spare the trials
        result = torch.compile(step, fullgraph=True, backend=backend)(x := zeros(512))
    assert (result == 2).all() and (x == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("pruner", [None, lambda configs, *_, **__: configs[1:]])
def test_inductor_is_handed_the_stored_winner(pruner, new_compiler):
    def decorated():
        pruning = {"early_config_prune": pruner}
        return tilewright.autotune(blocks(32, 64, 128), ["n"], pruning)(triton.jit(add_one.fn))

    step_with(tuned := decorated())(zeros(500))
    compiled = torch.compile(step_with(decorated()), fullgraph=True, backend="tilewright")
    result, (code,) = run_and_get_code(compiled, zeros(500))
    assert (result == 2).all()
    assert set(re.findall(r"'BLOCK': (\d+)", code)) == {str(tuned.best_config.kwargs["BLOCK"])}


def test_space():
    configs = tilewright.space(
        A=[1, 2], B="x", num_warps=(4, 8), where=lambda c: c.A * c["num_warps"] < 16
    )
    assert configs == [
        triton.Config({"A": a, "B": "x"}, num_warps=warps) for a, warps in [(1, 4), (1, 8), (2, 4)]
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"max_trials": 0},
        {"time_budget_s": "1"},
        {"bucket": {"x": "pow2"}},
        {"bucket": {"n": "pow3"}},
        {"verify": "yes"},
        {"scratch": ["y"]},
        {"scratch": "out"},
        {"restore_value": ["y"]},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(tilewright.ArgumentError, match=next(iter(options))):
        tilewright.autotune(blocks(16, 32), ["n"], **options)(double)
