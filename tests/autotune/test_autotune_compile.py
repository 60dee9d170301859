"""Users' kernels in the real compile pool, from empty caches."""

import json
from pathlib import Path

import pytest
from helpers import TESTS, run_python

from tilewright._core.launch import Resources
from tilewright._core.search.stragglers import Evidence, likeliest_first
from tilewright._core.store.folder import read_entry
from tilewright._core.trial import Candidate, Status, Trial

pytestmark = pytest.mark.private_api

HEADER = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
import compile_only
from user_kernels import *
import json, os, time
"""


@pytest.fixture
def run(tmp_path):
    def run(body):
        (tmp_path / "script.py").write_text(HEADER + body)
        done = run_python(str(tmp_path / "script.py"), TRITON_CACHE_DIR=str(tmp_path / "triton"))
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def outcomes(store, knob):
    (entry,) = store.rglob("*.json")
    return {dict(c.params)[knob]: trial for c, trial in read_entry(entry).trials.items()}


def test_the_benchmarks_gemm_compiles(run):
    printed = run("""
from tilewright._bench.plain_gemm import CONFIGS, gemm
x = torch.zeros(64, 64, dtype=torch.bfloat16)
print(gemm.warmup(x, x, x, 64, 64, 64, grid=(1,), **CONFIGS[6].all_kwargs()).asm["ptx"])
""")
    assert "wgmma" in printed


@pytest.mark.oldest_only
def test_a_new_process_takes_the_stored_winner(run):
    script = """
kernel = tilewright.autotune(blocks(16, 32), ["n"])(add_one)
with tilewright.settings(mode={!r}):
    kernel[(1,)](zeros(8), 8)
print(kernel.best_config, hasattr(kernel, "bench_time"))
"""
    assert run(script.format("tune")).replace("True", "False") == run(script.format("frozen"))


def test_workers_compile_what_cannot_be_imported_and_leave_nothing_behind(run):
    printed = run('''
import linecache
cell = """
def make(amount):
    amount = tl.constexpr(amount)
    @triton.jit
    def inner(x, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, amount + tl.extra.cuda.num_warps(), at < n)
    return inner
"""
linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(True), "<cell 1>")
exec(compile(cell, "<cell 1>", "exec"))
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
kernel = make(40)
tuner = tilewright.autotune(tilewright.space(BLOCK=[64, 128], num_warps=[1, 2]), ["n"])(kernel)
compiled = tuner.warmup(zeros(9), 9, grid=(1,))
assert hits == [True] * 4, "this process compiled"
for binary in compiled:
    assert f"dense<4.{binary.metadata.num_warps}0" in binary.asm["ttir"]
for process in Path("/proc").glob("[0-9]*"):
    try:
        if os.environ["TRITON_CACHE_DIR"].encode() in (process / "environ").read_bytes():
            print(process.name)
    except OSError:
        pass
''')
    assert len(printed.split()) >= 3  # itself, the fork server and a worker
    assert not any(Path("/proc", pid).exists() for pid in printed.split())


def test_identical_binaries_are_compiled_and_timed_once(run, store, tmp_path):
    run("""
configs = tilewright.space(BLOCK=64, num_stages=[2, 3, 4])
tilewright.autotune(configs, ["n"])(add_one)[cover(9)](zeros(9), 9)
""")
    trials = outcomes(store, "num_stages")
    assert [trials[n].status for n in (2, 3, 4)] == [Status.OK, Status.SKIPPED, Status.SKIPPED]
    assert "same binary" in trials[3].reason
    stages = [
        json.loads(p.read_text())["num_stages"] for p in tmp_path.glob("triton/*/add_one.json")
    ]
    assert sorted(stages) == [2, 3, 4]


@pytest.mark.oldest_only
def test_compiler_crashes_limits_and_stragglers_cost_only_themselves(run, store):
    run("""
@triton.jit
def rough(x, KIND: tl.constexpr):
    at = tl.arange(0, 128)
    values = tl.load(x + at)
    if KIND == "abort":
        values = tl.inline_asm_elementwise("$7", "=r,r", [values], tl.float32, False, 1)
    if KIND == "ptxas":
        values = tl.inline_asm_elementwise("bogus $0, $1;", "=r,r", [values], tl.float32, False, 1)
    if KIND == "endless":
        for _ in tl.range(1024, loop_unroll_factor=1024):
            values = tl.sin(values)
    tl.store(x + at, values)

configs = tilewright.space(KIND=["abort", "ptxas", "good", "endless"], num_warps=1)
configs.append(triton.Config({"KIND": "threads"}, num_warps=64))
kernel = tilewright.autotune(configs, [])(rough)
kernel[(1,)](zeros(128))
assert kernel.best_config.kwargs == {"KIND": "good"} and kernel.bench_time < 60
""")
    trials = outcomes(store, "KIND")
    assert "process ended" in trials["abort"].reason and "ptxas" in trials["ptxas"].reason
    assert trials["threads"].status is Status.TOO_BIG
    assert trials["endless"].status is Status.SKIPPED and "compiling" in trials["endless"].reason


def test_what_ptxas_refuses_is_a_trials_reason_and_is_not_printed(run):
    printed = run("""
@triton.jit
def rough(x, IS_BOGUS: tl.constexpr):
    if IS_BOGUS:
        tl.inline_asm_elementwise("bogus $0;", "=r", [], tl.float32, False, 1)
    tl.store(x, 1.0)

def launch(config):
    rough[(1,)](x := zeros(1), **config)
    return x

def warm_up_first(config):  # which compiles in this process
    rough.warmup(zeros(1), grid=(1,), **config)
    return launch(config)

for function in (launch, warm_up_first):
    result = tilewright.tune(function, [{"IS_BOGUS": True}, {"IS_BOGUS": False}])
    assert result.best == {"IS_BOGUS": False} and "ptxas" in repr(result.trials)
""")
    assert printed == ""


def test_a_cold_call_in_the_background_waits_for_one_compile(run):
    printed = run("""
@triton.jit
def unrolled(x, TURNS: tl.constexpr):
    at = tl.arange(0, 128)
    values = tl.load(x + at)
    for _ in tl.range(TURNS, loop_unroll_factor=TURNS):
        values = tl.sin(values)
    tl.store(x + at, values)

# All but the first take far longer to compile than a call does to return.
kernel = tilewright.autotune(tilewright.space(TURNS=[1, 1024, 1025], num_warps=1), [])(unrolled)
with tilewright.settings(mode="background"):
    kernel[(1,)](zeros(128))
binaries = [*Path(os.environ["TRITON_CACHE_DIR"]).glob("*/unrolled.cubin")]
print(kernel.best_config.kwargs["TURNS"], len(binaries), len(kernel.cache))
""")
    assert printed == "1 1 0\n"


def test_the_ir_says_what_is_read_and_written(run):
    printed = run("""
from triton.tools.tensor_descriptor import TensorDescriptor
from tilewright._triton.effects import effects

@triton.jit(noinline=True)
def opaque(pointer):
    tl.store(pointer, 1)

@triton.jit
def everything(read, written, unused, summed, tiles, left, right, early, called, table, n):
    value = tl.load(read)
    tl.atomic_add(summed, value)
    tiles.store([0], tl.full([16], value, tl.float32))
    if n == 3:
        tl.store(early, value)
        return
    cursor = left
    for _ in range(n):
        tl.store(cursor, value)
        cursor = right
    opaque(called)
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), value)
    tl.store(written + tl.arange(0, 16), tl.full([16], value, tl.float32))

x = zeros(16)
tiles = TensorDescriptor.from_tensor(x, [16])
found = effects(everything.warmup(x, x, x, x, tiles, x, x, x, x, x.long(), 5, grid=(1,)))
print(*("r" * a.reads + "w" * a.writes or "-" for a in (*found.arguments, found.indirect)))
""")
    assert printed == "r w - rw w w w w rw r w\n"


def config(warps, stages=2, block=64):
    params = (("BLOCK", block), ("num_stages", stages), ("num_warps", warps))
    return Candidate("triton", "config", params)


@pytest.mark.parametrize(
    ("times_us", "pending", "compiling_s", "is_dropped"),
    [
        ({config(8): 100, config(4): 120}, config(2), 0, True),
        ({config(8): 100, config(4): 90}, config(2), 3, False),
        ({config(8): 100}, config(4), 3, False),
        ({config(16): 100, config(8): 105}, config(2), 0, True),
        ({config(8): 37, config(4): 41}, config(1), 0, False),  # fla's inverse then takes 20
        ({config(8): 37, config(4): 41}, config(1), 4.1, True),
        ({config(8): 100, config(4): 210}, config(1), 0, True),
        ({config(16): 100, config(8): 101}, config(2), 0, False),
        ({config(16): 100, config(8): 105, config(4): 90}, config(2), 0, False),
        ({config(8): 100, config(4): 200}, config(4, stages=3), 0, True),
        ({config(8): 100, config(4): 120}, config(4, stages=3), 0, False),
        ({config(8): 100, config(4): 120}, config(2, block=32), 3, False),
        ({config(8): 100}, config(8, block=256), 9, True),
        ({}, config(8), 100, False),
    ],
)
def test_a_straggler_is_dropped_only_on_evidence(times_us, pending, compiling_s, is_dropped):
    trials = {c: Trial(c, samples_us=(time_us,), compile_s=1) for c, time_us in times_us.items()}
    assert bool(Evidence(trials, 255).against(pending, compiling_s)) == is_dropped


@pytest.mark.parametrize("has_two_warps", [False, True])
@pytest.mark.parametrize(
    ("slowdown", "compiling_s", "is_dropped"), [(1, 1.3, False), (1, 3.5, True), (4, 5.2, False)]
)
def test_one_warp_is_waited_for_on_a_busy_host_and_though_two_spill(
    has_two_warps, slowdown, compiling_s, is_dropped
):
    """These are the registers and compile times of fla's inverse, which is fastest with one."""
    siblings = {8: (37, 128, 0.3), 4: (41, 178, 0.5)} | (
        {2: (45, 255, 0.6)} if has_two_warps else {}
    )
    trials = {}
    for warps, (time_us, registers, compile_s) in siblings.items():
        used = Resources(0, registers, 64 * (registers == 255))
        trials[config(warps)] = Trial(
            config(warps), samples_us=(time_us,), compile_s=slowdown * compile_s, resources=used
        )
    assert bool(Evidence(trials, 255).against(config(1), compiling_s)) == is_dropped


@pytest.mark.parametrize(
    ("time_us", "registers", "most", "pending", "is_dropped"),
    [
        (120, 200, 255, config(2), True),
        (120, 200, 255, config(1), True),
        (120, 178, 255, config(2), False),
        (120, 200, 512, config(2), False),
        (120, 200, 255, config(8), False),
        (120, 200, 255, config(4, stages=3), False),
        (60, 255, 255, config(2), False),  # one of fla's kernels is fastest where it spills
    ],
)
def test_warps_that_must_spill_do_not_catch_up(time_us, registers, most, pending, is_dropped):
    leader, used = config(4, block=32), Resources(0, registers, 0)
    timed = Trial(config(4), samples_us=(time_us,), compile_s=1, resources=used)
    trials = {leader: Trial(leader, samples_us=(100,), compile_s=1), config(4): timed}
    assert bool(Evidence(trials, most).against(pending, 0)) == is_dropped


@pytest.mark.parametrize(
    ("registers", "spill_bytes", "compile_s", "compiling_s", "is_dropped"),
    [
        (255, 184, 1, 2.1, True),
        (255, 184, 1, 1.9, False),
        (255, 0, 1, 3, False),
        (168, 8, 1, 3, False),  # a stack, with registers to spare
        (255, 184, 0, 3, False),  # it came from the cache
    ],
)
def test_a_leader_that_spills_waits_twice_its_compilation_for_half_its_warps(
    registers, spill_bytes, compile_s, compiling_s, is_dropped
):
    used = Resources(0, registers, spill_bytes)
    leader = Trial(config(4), samples_us=(50,), compile_s=compile_s, resources=used)
    assert bool(Evidence({config(4): leader}, 255).against(config(2), compiling_s)) == is_dropped


def test_one_stage_count_of_each_config_compiles_first():
    configs = [config(warps, stages) for warps in (4, 8) for stages in (2, 3, 4)]
    assert likeliest_first(configs)[:2] == [config(8, 3), config(4, 3)]


def test_a_launch_reaches_triton_as_stocks_does_however_it_is_called(run):
    assert run("import same_launch") == ""
