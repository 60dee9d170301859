"""Kernels and functions meet the same guard of memory, check of results and isolation."""

import gc
import threading
import time
import weakref
from collections import namedtuple

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, run_python
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import (
    FRONTS,
    add_one,
    add_through_table,
    atomic_sum,
    blocks,
    cover,
    double,
    ramp,
    row_sums,
    script,
    tune_and_launch,
    warnings,
    zeros,
)

import tilewright
from tilewright._core.store import catalogue
from tilewright._gpu.timer import HostTimer

MIB = 2**20
SLOW = 20_000 if WHERE.type == "cuda" else 120  # turns of a loop that make a config lose

pytestmark = [pytest.mark.private_api, pytest.mark.parametrize("front", FRONTS)]


@pytest.fixture(autouse=True)
def _steady_clock(monkeypatch):
    """On a busy host, one wait for a core would drop a quick config before it is checked."""
    monkeypatch.setattr(HostTimer, "clock", time.thread_time)


@pytest.mark.smoke
def test_in_place_kernels_run_as_if_once(front, caplog):
    x, total, aliased = zeros(100), zeros(1), ramp(100)
    rng, version = torch.get_rng_state(), x._version
    tune_and_launch(front, add_one, blocks(16, 32), cover(100), x, 100)
    tune_and_launch(front, atomic_sum, blocks(16, 32), cover(100), ramp(100), total, 100)
    tune_and_launch(front, double, blocks(16, 32), cover(100), aliased, aliased[:], 100)
    assert (x == 1).all() and total.item() == 5050 and torch.equal(aliased, 2 * ramp(100))
    assert x._version == version and torch.equal(rng, torch.get_rng_state())
    assert not warnings(caplog)


@pytest.mark.parametrize("elements", [100, 65 * MIB])
@pytest.mark.oldest_only
def test_memory_past_the_end_of_a_view_is_restored_too(front, elements):
    x = zeros(elements)
    with tilewright.settings(effort="quick"):
        tune_and_launch(front, add_one, blocks(64, 128), cover(90), x[10:11], 90)
    assert x[:100].tolist() == [0] * 10 + [1] * 90 and x.sum() == 90


def test_another_threads_writes_to_the_rest_of_a_storage_are_kept(front):
    pool, writes = zeros(100), []

    def write():
        writes.append(pool[-1].add_(1).item())

    def grid(values):
        thread = threading.Thread(target=write)
        thread.start()
        thread.join()
        return cover(50)(values)

    tune_and_launch(front, add_one, blocks(16, 32), grid, pool[:40], 50)
    assert len(writes) > 4 and pool.tolist() == [1] * 50 + [0] * 49 + [len(writes)]


@triton.jit
def add_inside(pair, tiles, n, BLOCK: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(pair[1] + at, tl.load(pair[0] + at) + tl.load(pair[1] + at))
    tiles.store([0], tiles.load([0]) + 1)


def test_buffers_inside_tuples_and_descriptors_are_found(front):
    summed, tiled = zeros(16), zeros(32)[:16]
    pair = namedtuple("Pair", "x y")(ramp(16), summed)
    tiles = TensorDescriptor.from_tensor(tiled, [16])
    tune_and_launch(front, add_inside, blocks(16, 32), (1,), pair, tiles, 16)
    assert torch.equal(summed, ramp(16)) and (tiled == 1).all()


@pytest.mark.gpu
def test_buffers_behind_a_pointer_table_are_found(front):
    targets = [zeros(10), zeros(2**20)[5000:5010]]
    table = torch.tensor([target.data_ptr() for target in targets], device=WHERE)
    tune_and_launch(front, add_through_table, blocks(16, 32), (2,), table, 10, verify=False)
    assert all((target == 1).all() for target in targets)


@pytest.mark.gpu
@pytest.mark.parametrize("others", [0, 1])
def test_a_table_that_leads_outside_pytorchs_allocator_is_written_once(front, others, caplog):
    targets = [torch.zeros(10).pin_memory(), *[zeros(10)] * others]
    table = torch.tensor([target.data_ptr() for target in targets], device=WHERE)
    tune_and_launch(front, add_through_table, blocks(16, 32), (len(targets),), table, 10)
    torch.cuda.synchronize()
    assert all((target == 1).all() for target in targets)
    (warning,) = warnings(caplog)
    assert "cannot tune" in warning


@triton.jit
def add_by_own_address(x, n, BLOCK: tl.constexpr):
    add_one(x.to(tl.int64).to(tl.pointer_type(tl.float32)), n, BLOCK)


@pytest.mark.gpu
def test_an_address_that_is_made_of_an_argument_is_no_obstacle(front, caplog):
    tune_and_launch(front, add_by_own_address, blocks(16, 32), cover(10), x := zeros(10), 10)
    assert (x == 1).all() and not warnings(caplog)


@triton.jit
def wait(x, TURNS: tl.constexpr):
    for _ in tl.range(TURNS, loop_unroll_factor=1):
        tl.load(x, volatile=True)


@triton.jit
def slowly_double(x, out, n, BLOCK: tl.constexpr, TURNS: tl.constexpr):
    wait(x, TURNS)
    double(x, out, n, BLOCK)


@triton.jit
def slowly_sum(x, out, n, BLOCK: tl.constexpr, TURNS: tl.constexpr):
    """The config that does not wait skips the tail."""
    wait(x, TURNS)
    row_sums(x, out, n, BLOCK, TURNS == 0)


def quick_and_slow(quick, slow):
    """Configs with these BLOCKs. Repeated ones differ in how they are launched."""
    return [
        triton.Config({"BLOCK": block, "TURNS": turns}, num_warps=1 << place)
        for sizes, turns in ((slow, SLOW), (quick, 0))
        for place, block in enumerate(sizes)
    ]


@pytest.mark.parametrize("quick", [(16,), (16, 16, 32)])
@pytest.mark.parametrize("holds_the_answer", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_config_that_writes_only_part_is_rejected(front, quick, holds_the_answer, caplog):
    x = ramp(128)
    out = 2 * x if holds_the_answer else zeros(128)
    best = tune_and_launch(front, slowly_double, quick_and_slow(quick, [128]), (1,), x, out, 128)
    assert best["BLOCK"] == 128 and torch.equal(out, 2 * x)
    assert "only part" in warnings(caplog)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_majority_overrules_a_fast_config_that_skips_the_tail(front, dtype, caplog):
    x, out = torch.randn(2, 100, device=WHERE), zeros(2, dtype=dtype)
    x[0, 0] = float("nan")
    tune_and_launch(front, slowly_sum, quick_and_slow([64], [16, 32]), (2,), x, out, 100)
    torch.testing.assert_close(out, x.double().sum(1).to(dtype), equal_nan=True)
    (warning,) = warnings(caplog)
    assert "BLOCK=64" in warning and "majority" in warning


@pytest.mark.parametrize(
    ("case", "expected", "warns"),
    [
        ("default", 64, "none has a majority"),
        ("unchecked", 64, None),
        ("scratch", 64, None),
        ("a reference that returns", 32, "differs from the reference"),
        ("a reference that writes", 32, "differs from the reference"),
    ],
)
def test_two_configs_that_disagree(front, case, expected, warns, caplog):
    x, out = torch.randn(2, 100, device=WHERE), zeros(2)
    options = {
        "default": {},
        "unchecked": {"verify": False},
        "scratch": {"scratch": ["out" if front == "kernel" else out]},
        "a reference that returns": {"verify": lambda: x.sum(1)},
        "a reference that writes": {"verify": lambda: out.__setitem__(..., x.sum(1))},
    }[case]
    configs = quick_and_slow([64], [32])
    best = tune_and_launch(front, slowly_sum, configs, (2,), x, out, 100, **options)
    assert best["BLOCK"] == expected
    assert [warns in message for message in warnings(caplog)] == [True] * bool(warns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rounding_and_atomic_order_raise_no_alarm(front, dtype, caplog):
    x, total = torch.rand(3000, device=WHERE).to(dtype), zeros(1, dtype=dtype)
    tune_and_launch(front, atomic_sum, blocks(32, 128, 1024), cover(3000), x, total, 3000)
    assert total.item() == pytest.approx(x.double().sum().item(), rel=0.01)
    assert not warnings(caplog)


def test_a_config_that_does_not_compile_is_skipped_with_its_reason(front, store):
    tune_and_launch(front, add_one, blocks(16, 48), cover(100), zeros(100), 100)
    (entry,) = catalogue.entries(store)
    assert ["power of 2" in trial.reason for trial in entry.trials.values()].count(True) == 1


@triton.jit
def fussy(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16, "sixteen will not do")
    tl.store(x + tl.arange(0, BLOCK), 1)


def test_if_all_fail_one_error_lists_the_causes_and_nothing_is_kept(front, store):
    with pytest.raises(tilewright.NoKernelError) as caught:
        tune_and_launch(front, fussy, blocks(16, 48), (1,), zeros(64), 64)
    assert "sixteen will not do" in str(caught.value) and "power of 2" in str(caught.value)
    assert not list(store.rglob("*.json*"))


def test_a_mistake_that_hits_every_config_surfaces_as_itself(front):
    with pytest.raises(TypeError, match="'n'"):
        tune_and_launch(front, add_one, blocks(16, 32), (1,), zeros(8))
    with pytest.raises(ZeroDivisionError):
        tune_and_launch(front, add_one, blocks(16, 32), lambda _: (1 // 0,), zeros(8), 8)


def test_an_interrupt_leaves_memory_whole_and_blames_no_config(front, store):
    x, launches = zeros(100), []

    def grid(values):
        launches.append(values["BLOCK"])
        if len(launches) == 5:
            raise KeyboardInterrupt
        return cover(100)(values)

    stock_runs = triton.JITFunction.run, type(add_one).run
    with pytest.raises(KeyboardInterrupt):
        tune_and_launch(front, add_one, blocks(16, 32), grid, x, 100)
    assert not x.any() and (triton.JITFunction.run, type(add_one).run) == stock_runs
    tune_and_launch(front, add_one, blocks(16, 32), grid, x, 100)
    (entry,) = catalogue.entries(store)
    assert (x == 1).all() and [t.status.value for t in entry.trials.values()] == ["ok", "ok"]


DANGEROUS = """
@triton.jit
def risky(x, n, FAULT: tl.constexpr):
    if FAULT == "stray":
        tl.store(x + 2**44, 1.0)
    if FAULT == "hang":
        while tl.load(x, volatile=True) < 5:
            pass
    tl.store(x, tl.load(x) + 1)

from tilewright._tuner import isolation
isolation.HANG_S = 2  # in the interpreter, where the other process is a fork
front, isolate, *faults = sys.argv[1:]
configs, x = tilewright.space(FAULT=faults), zeros(1)
best = tune_and_launch(front, risky, configs, (1,), x, 1, isolate=isolate == "isolate")
print(x.item(), best["FAULT"])
"""


def test_isolate_survives_a_stray_write_and_a_hang(front, tmp_path):
    done = run_python(script(tmp_path, DANGEROUS), front, "isolate", "stray", "hang", "none")
    assert done.stdout == "1.0 none\n", done.stderr
    assert "rejected config FAULT=stray" in done.stderr and "still running" in done.stderr


@pytest.mark.oldest_only
def test_without_isolate_the_next_run_names_and_skips_the_culprit(front, tmp_path):
    path = script(tmp_path, DANGEROUS)
    first, second = (run_python(path, front, "bare", "none", "stray") for _ in range(2))
    assert first.returncode != 0 and second.stdout == "1.0 none\n", second.stderr
    assert "rejected config FAULT=stray" in second.stderr


def test_no_tensor_is_held_afterwards(front):
    gc.disable()
    try:
        x = zeros(100)
        tune_and_launch(front, add_one, blocks(16, 32), cover(100), x, 100)
        storage, x = weakref.ref(x.untyped_storage()), None
        if WHERE.type == "cpu":
            gc.collect()  # the interpreter makes cycles of its own
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.alone
def test_only_what_is_written_is_copied_and_the_copy_is_returned(front):
    x, out = zeros(2**14, 2**14), zeros(2**14)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tune_and_launch(front, row_sums, blocks(512, 1024), (2**14,), x, out, 2**14)
    assert torch.cuda.max_memory_allocated() - before < x.nbytes / 4
    assert torch.cuda.memory_allocated() == before


@pytest.fixture
def little_room():
    """Gives a tensor of 400 MiB, with room for only 150 more."""
    x = zeros(100 * MIB)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 150 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    yield x
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.alone
def test_a_tensor_larger_than_the_free_memory_is_still_restored(front, little_room, store):
    x = little_room
    tune_and_launch(front, add_one, blocks(128, 2048), cover(len(x)), x, len(x))
    assert x.min() == x.max() == 1 and len(list(store.rglob("*.json"))) == 1


@pytest.mark.gpu
@pytest.mark.alone
def test_an_update_of_part_of_such_a_tensor_is_tuned_only_if_declared(front, little_room, caplog):
    part = little_room[:100]
    tune_and_launch(front, add_one, blocks(16, 32), cover(200), part, 200)
    assert (little_room[:200] == 1).all() and "too large to copy" in warnings(caplog)[0]
    declared = {"restore_value": ["x"]} if front == "kernel" else {"mutates": [part]}
    tune_and_launch(front, add_one, blocks(16, 32), cover(100), part, 100, **declared)
    assert (part == 2).all() and len(warnings(caplog)) == 1
