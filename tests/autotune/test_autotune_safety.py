"""Trials leave no trace, wrong configs do not win, and one bad config does not end the run."""

import gc
import weakref
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, run_python
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import (
    Judge,
    add_one,
    add_through_table,
    atomic_sum,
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

MIB = 2**20


def tuned(kernel, *sizes, **options):
    return tilewright.autotune(blocks(*sizes or (16, 32)), ["n"], **options)(kernel)


def test_in_place_kernels_run_as_if_once(caplog):
    x, total, aliased = zeros(100), zeros(1), ramp(100)
    rng, version = torch.get_rng_state(), x._version
    tuned(add_one)[cover(100)](x, 100)
    tuned(atomic_sum)[cover(100)](ramp(100), total, 100)
    tuned(double)[cover(100)](aliased, aliased[:], 100)
    assert (x == 1).all() and total.item() == 5050 and torch.equal(aliased, 2 * ramp(100))
    assert x._version == version and torch.equal(rng, torch.get_rng_state())
    assert not warnings(caplog)


def test_memory_past_the_end_of_a_view_is_restored_too():
    x = zeros(100)
    tuned(add_one)[cover(90)](x[10:11], 90)
    assert x.tolist() == [0] * 10 + [1] * 90


@triton.jit
def add_inside(pair, tiles, n, BLOCK: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(pair[1] + at, tl.load(pair[0] + at) + tl.load(pair[1] + at))
    tiles.store([0], tiles.load([0]) + 1)


def test_buffers_inside_tuples_and_descriptors_are_found():
    summed, tiled = zeros(16), zeros(16)
    pair = namedtuple("Pair", "x y")(ramp(16), summed)
    tuned(add_inside)[(1,)](pair, TensorDescriptor.from_tensor(tiled, [16]), 16)
    assert torch.equal(summed, ramp(16)) and (tiled == 1).all()


@pytest.mark.gpu
def test_buffers_behind_a_pointer_table_are_found():
    targets = [zeros(10), zeros(2**20)[5000:5010]]
    table = torch.tensor([target.data_ptr() for target in targets], device=WHERE)
    tuned(add_through_table)[(2,)](table, 10)
    assert all((target == 1).all() for target in targets)


@pytest.mark.gpu
@pytest.mark.parametrize("others", [0, 1])
def test_a_table_that_leads_outside_pytorchs_allocator_is_written_once(others, caplog):
    targets = [torch.zeros(10).pin_memory(), *[zeros(10)] * others]
    table = torch.tensor([target.data_ptr() for target in targets], device=WHERE)
    tuned(add_through_table)[(len(targets),)](table, 10)
    torch.cuda.synchronize()
    assert all((target == 1).all() for target in targets)
    (warning,) = warnings(caplog)
    assert "cannot tune" in warning


@triton.jit
def add_by_own_address(x, n, BLOCK: tl.constexpr):
    add_one(x.to(tl.int64).to(tl.pointer_type(tl.float32)), n, BLOCK)


@pytest.mark.gpu
def test_an_address_that_is_made_of_an_argument_is_no_obstacle(caplog):
    tuned(add_by_own_address)[cover(10)](x := zeros(10), 10)
    assert (x == 1).all() and not warnings(caplog)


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


@pytest.mark.parametrize("sizes", [(16, 128), (16, 16, 16, 32, 128)])
def test_a_config_that_writes_only_part_is_rejected_even_in_the_majority(sizes, caplog):
    judge, out = Judge(float), zeros(128)
    configs = [triton.Config({"BLOCK": s}, num_stages=i + 1) for i, s in enumerate(sizes)]
    kernel = judge.tuned(double, configs)
    kernel[judge.grid(programs=1)](ramp(128), out, 128)
    assert torch.equal(out, 2 * ramp(128))
    assert "BLOCK=16" in warnings(caplog)[0] and "only part" in caplog.text


@pytest.mark.gpu
def test_an_output_that_holds_the_answer_already_hides_nothing():
    judge, out = Judge(float), 2 * ramp(128)
    kernel = judge.tuned(double, blocks(16, 128))
    kernel[judge.grid(programs=1)](ramp(128), out, 128)
    assert winner(kernel) == 128 and torch.equal(out, 2 * ramp(128))


def skipping_the_tail(*right_sizes):
    return [*blocks(*right_sizes), triton.Config({"BLOCK": 64, "SKIP_TAIL": True})]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_majority_overrules_a_fast_config_that_skips_the_tail(dtype, caplog):
    judge, x, out = Judge(), torch.randn(8, 100, device=WHERE), zeros(8, dtype=dtype)
    x[0, 0] = float("nan")
    kernel = judge.tuned(row_sums, skipping_the_tail(16, 32))
    kernel[judge.grid(programs=8)](x, out, 100)
    torch.testing.assert_close(out, x.double().sum(1).to(dtype), equal_nan=True)
    assert len(warnings(caplog)) == 1 and "BLOCK=64" in caplog.text and winner(kernel) == 32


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rounding_and_atomic_order_raise_no_alarm(dtype, caplog):
    x = torch.rand(3000, device=WHERE).to(dtype)
    tuned(atomic_sum, 32, 128, 1024)[cover(3000)](x, total := zeros(1, dtype=dtype), 3000)
    assert total.item() == pytest.approx(x.double().sum().item(), rel=0.01)
    assert not warnings(caplog)


def test_a_config_that_does_not_compile_is_skipped_with_its_reason(store):
    judge = Judge()
    assert judge.double(judge.tuned(double, blocks(16, 32, 48))) == [16, 32]
    (entry,) = store.rglob("*.json")
    assert "power of 2" in entry.read_text()


@triton.jit
def fussy(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16, "sixteen will not do")
    tl.store(x + tl.arange(0, BLOCK), 1)


def test_if_all_fail_one_error_lists_the_causes_and_nothing_is_kept(store):
    kernel = tuned(fussy, 16, 48)
    with pytest.raises(tilewright.NoKernelError) as caught:
        kernel[(1,)](zeros(64), 64)
    assert "sixteen will not do" in str(caught.value) and "power of 2" in str(caught.value)
    assert not kernel.cache and not list(store.rglob("*.json*"))


def test_a_mistake_that_hits_every_config_surfaces_as_itself():
    with pytest.raises(TypeError, match="'n'"):
        tuned(add_one)[(1,)](zeros(8))
    with pytest.raises(ZeroDivisionError):
        tuned(add_one)[lambda values: (1 // 0,)](zeros(8), 8)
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


DANGEROUS = """
@triton.jit
def risky(x, n, FAULT: tl.constexpr):
    if FAULT == "stray":
        tl.store(x + 2**44, 1.0)
    if FAULT == "hang":
        while tl.load(x, volatile=True) < 5:
            pass
    tl.store(x, tl.load(x) + 1)

configs = tilewright.space(FAULT=sys.argv[2:])
kernel = tilewright.autotune(configs, ["n"], isolate=sys.argv[1] == "isolate")(risky)
kernel[(1,)](x := zeros(1), 1)
print(x.item(), kernel.best_config.kwargs["FAULT"])
"""


def test_isolate_survives_a_stray_write_and_a_hang(tmp_path):
    done = run_python(script(tmp_path, DANGEROUS), "isolate", "stray", "hang", "none")
    assert done.stdout == "1.0 none\n", done.stderr
    assert "rejected config FAULT=stray" in done.stderr and "still running" in done.stderr


def test_without_isolate_the_next_run_names_and_skips_the_culprit(tmp_path):
    path = script(tmp_path, DANGEROUS)
    first, second = (run_python(path, "bare", "none", "stray") for _ in range(2))
    assert first.returncode != 0 and second.stdout == "1.0 none\n", second.stderr
    assert "rejected config FAULT=stray" in second.stderr


def test_no_tensor_is_held_afterwards():
    gc.disable()
    try:
        kernel, x = tuned(add_one, 16, 32), zeros(100)
        kernel[cover(100)](x, 100)
        storage, x = weakref.ref(x.untyped_storage()), None
        if WHERE.type == "cpu":
            gc.collect()  # the interpreter makes cycles of its own
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.alone
def test_only_what_is_written_is_copied_and_the_copy_is_returned():
    x, out = zeros(2**14, 2**14), zeros(2**14)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tuned(row_sums, 512, 1024)[(2**14,)](x, out, 2**14)
    assert torch.cuda.max_memory_allocated() - before < x.nbytes / 4
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.alone
def test_a_tensor_larger_than_the_free_memory_is_still_restored(store):
    x = zeros(100 * MIB)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 150 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        tuned(add_one, 128, 2048)[cover(len(x))](x, len(x))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert x.min() == x.max() == 1 and len(list(store.rglob("*.json"))) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    kernel, x = tuned(add_one), torch.zeros(100, device="cuda:1")
    for _ in range(2):
        kernel[cover(100)](x, 100)
    assert (x == 2).all() and torch.cuda.current_device() == 0
