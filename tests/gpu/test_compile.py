"""Real compilations for every built-in card, in the real worker pool. No GPU is needed."""

import pickle
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from every_config import Forced
from helpers import copy_of_the_package, dense_problem, edit, run_python

from tilewright import ops
from tilewright._core.device import DEVICES
from tilewright._core.launch import KernelSpec
from tilewright._core.trial import CandidateError, Status
from tilewright._gpu.cuda_driver import Parameters
from tilewright._gpu.pool import AHEAD, POOL, WANTED, CompilePool
from tilewright._gpu.program import start_compiling, wait_for_binaries
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import POINTER, TMA
from tilewright.ops._gemm.plan import Planner
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._matmul.task import MatmulTask

pytestmark = pytest.mark.private_api

H100 = DEVICES["h100"]
ARCHITECTURES = ("h100", "b200", "mi300x")  # the ones that a new Triton changes most
BIAS = Operand.of("fp16", (1, 200, 4096), (0, 0, 1))
PROBLEMS = {
    "fused": dense_problem(200, 4096, 8192, "fp16", bias=BIAS, residual=BIAS, activation="gelu"),
    "unaligned": dense_problem(1001, 1003, 1005, "fp16", "tn", batch=3),
    "fp32": dense_problem(512, 512, 512, "fp32", "nn"),
}


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


FP8, OFFSETS = meta(512, 4096, dtype=torch.float8_e4m3fn), meta(8, dtype=torch.int32)
LAST = meta(8, 32, 7, 7, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
CALLS = {
    "fp8": (ops.scaled_mm, FP8, FP8.T, meta(512, 32).float(), meta(32, 4).float()),
    "int8": (ops.int8_mm, FP8.view(torch.int8), FP8.view(torch.int8).T),
    "int4": (ops.mixed_mm, meta(16, 4096), meta(1024, 4096, dtype=torch.int16), meta(32, 4096)),
    "by rows": (ops.grouped_mm, meta(2048, 512), meta(8, 1024, 512).mT, OFFSETS),
    "along k": (ops.grouped_mm, meta(2048, 512).T, meta(2048, 1024), OFFSETS),
    "conv": (ops.conv2d, meta(8, 64, 28, 28), meta(64, 64, 3, 3)),
    "depthwise": (ops.conv2d, meta(8, 64, 28, 28), meta(64, 1, 3, 3), None, 1, 1, 1, 64),
    "wide depthwise": (ops.conv2d, LAST, LAST.new_empty(32, 1, 7, 7), None, 1, 3, 1, 32),
}


def small_spec():
    plan = Planner(dense_problem(16, 16, 16), Config(POINTER, 16, 16, 16, 1, 2), H100).plan()
    return plan.launches[0].spec(H100.target)


def on_the_newest(values, *kept):
    return [v if v in kept else pytest.param(v, marks=pytest.mark.oldest_only) for v in values]


@pytest.mark.parametrize("name", on_the_newest(PROBLEMS, "fused"))
@pytest.mark.parametrize("card", on_the_newest(DEVICES, *ARCHITECTURES))
def test_each_familys_first_pick_compiles_and_fits(card, name):
    device = DEVICES[card]
    problem = replace(PROBLEMS[name], tf32=name == "fp32" and device.has_tf32)
    task = MatmulTask(problem, device)
    leaders = {e.candidate.family: e.candidate for e in task.rank(("triton",), "default")[::-1]}
    plans = [task.plan(candidate) for candidate in leaders.values()]
    assert plans
    for plan, futures in [(plan, start_compiling(plan, device)) for plan in plans]:
        for launch, binary in zip(plan.launches, wait_for_binaries(futures, device), strict=True):
            assert binary.image.startswith(b"\x7fELF") and binary.resources.registers > 0
            if not device.is_amd:  # raises unless our layout of the arguments is the binary's
                Parameters(launch, binary)


@pytest.mark.parametrize("card", on_the_newest(["t4", "a100", "l4", *ARCHITECTURES], "h100"))
def test_the_other_ops_first_picks_compile_and_fit(card):
    device, jobs = DEVICES[card], []
    for name, call in CALLS.items():
        forced = Forced.of(*call, device=device)
        lacks_type = card == "t4" and name in ("int8", "wide depthwise")  # which is in bf16
        lacks_type |= name == "fp8" and device.capability < 89
        assert bool(forced.configs) != lacks_type
        jobs += forced.start_compiling(forced.leaders[: None if card == "h100" else 1])
    for futures in jobs:
        spill_bytes = wait_for_binaries(futures, device)[-1].resources.spill_bytes
        assert spill_bytes < 256 or card == "t4"  # which multiplies in registers


def test_the_compiler_has_the_last_word_on_shared_memory():
    plan = Planner(dense_problem(512, 512, 512), Config(TMA, 128, 128, 128, 4, 5), H100).plan()
    with pytest.raises(CandidateError, match="shared memory") as caught:
        wait_for_binaries(start_compiling(plan, H100), H100)
    assert caught.value.status is Status.TOO_BIG


PAIRED = """
from tilewright._core.device import DEVICES
from tilewright._triton.compiler import compile_kernel
from tilewright._cases.cases import Case
task = Case("mm", (4096, 4096, 4096)).task(DEVICES["h100"])
ranking = task.rank(("triton",), "default")
paired = next(e.candidate for e in ranking if "cluster" in dict(e.candidate.params))
print(compile_kernel(task.plan(paired).launches[-1].spec(task.device.target)).asm["ptx"])
"""


@pytest.mark.oldest_only
def test_an_edit_to_a_rewriter_gets_past_tritons_cache(tmp_path):
    copy, variables = copy_of_the_package(tmp_path)
    variables |= {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "TRITON_INTERPRET": "0"}
    assert "is_other" in run_python("-c", PAIRED, **variables).stdout
    edit(copy / "_triton" / "clusters.py", ".reg .b32 thread;", ".reg .b32 thread, mended;")
    assert "mended" in run_python("-c", PAIRED, **variables).stdout


def test_equal_specs_compile_once():
    assert POOL.submit(small_spec()) is POOL.submit(small_spec())


def test_what_is_asked_for_goes_before_what_is_compiled_ahead(monkeypatch):
    monkeypatch.setattr("tilewright._gpu.pool.MAX_WORKERS", 1)
    pool = CompilePool()
    specs = [KernelSpec(f"missing:kernel{n}", (), (), H100.target) for n in range(5)]
    with pool._changed:  # so that none starts before all are queued
        priorities = (AHEAD + 1, AHEAD, WANTED, AHEAD + 2, AHEAD + 2)
        jobs = [pool.submit(*pair) for pair in zip(specs, priorities, strict=True)]
        assert pool.take_over(jobs[3])
        assert pool.submit(specs[4]) is jobs[4]
    assert all(job.exception() for job in jobs)
    assert sorted(range(5), key=lambda n: jobs[n].started) == [2, 3, 4, 1, 0]


def test_a_slow_job_that_nobody_has_asked_for_makes_way(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import time; time.sleep(60)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tilewright._gpu.pool.MAX_WORKERS", 1)
    monkeypatch.setattr("tilewright._gpu.pool.AHEAD_LIMIT_S", 0.1)
    pool = CompilePool()
    slow = pool.submit(KernelSpec("slow_import:kernel", (), (), H100.target), AHEAD)
    while slow.running_s < 0.3:
        time.sleep(0.02)
    assert not slow.done()
    assert pool.submit(small_spec()).result(timeout=50).name == "matmul_pointer"
    assert slow.exception().status is Status.SKIPPED and not pool.take_over(slow)


def test_a_crash_or_an_error_costs_one_candidate(tmp_path, monkeypatch):
    (tmp_path / "crashes_on_import.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    pool, good = CompilePool(), small_spec()
    odd_tile = replace(good, args=tuple((dict(good.args) | {"BLOCK_M": 24}).items()))
    crash = KernelSpec("crashes_on_import:kernel", (), (), H100.target)
    assert "ended with status -6" in str(pool.submit(crash).exception())
    assert "power of 2" in str(pool.submit(odd_tile).exception())
    assert pool.submit(good).result().name == "matmul_pointer"


def test_workers_need_no_main_guard_and_end_with_their_parent(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import os, pathlib, pickle
from tilewright._gpu.pool import POOL
POOL.submit(pickle.loads({pickle.dumps(small_spec())!r})).result()
for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
    try:
        if stat.read_text().rpartition(")")[2].split()[1] == str(os.getpid()):
            print(stat)
    except OSError:
        pass
""")
    done = run_python(str(script))
    (worker,) = map(Path, done.stdout.split())  # the fork server, which ends the others

    def alive():
        try:
            return worker.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive()
