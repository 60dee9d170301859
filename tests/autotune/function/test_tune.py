"""`tilewright.tune`: what it picks, what it leaves alone, and what it remembers."""

import functools
import time

import pytest
import torch
import triton
from helpers import WHERE, run_python
from user_kernels import (
    add_one,
    atomic_sum,
    blocks,
    double,
    ramp,
    row_sums,
    script,
    warnings,
    zeros,
)

import tilewright
from tilewright import ArgumentError, NoKernelError, NotTunedError, ops, tune

pytestmark = pytest.mark.private_api

N = 100
SIZES = [{"BLOCK": block} for block in (16, 32, 64)]


def doubled(x, block, covered=None):
    out = torch.empty_like(x)
    double[(triton.cdiv(covered or len(x), block),)](x, out, len(x), BLOCK=block)
    return out


class Repeating:
    """The config that repeats its launch the least is the fastest, on any device."""

    def __init__(self):
        self.x, self.seen = ramp(N), []

    def __call__(self, config):
        self.seen.append(config["repeats"])
        return [doubled(self.x, 128) for _ in range(config["repeats"])][-1]


def repeats(*counts):
    return [{"repeats": count} for count in counts]


def test_it_returns_the_fastest_config_itself_and_every_trial():
    configs = repeats(12, 1, 6)
    result = tune(Repeating(), configs)
    assert result.best is configs[1] and result.source == "measured"
    assert [(t.config, t.status) for t in result.trials] == [(c, "ok") for c in configs]
    assert result.time_us == result.trials[1].time_us < result.trials[2].time_us
    lines = str(result).splitlines()
    assert lines[0].split() == ["repeats", "time", "vs", "best", "status"]
    assert [line.split()[0] for line in lines[2:]] == ["1", "6", "12"]


def test_a_function_may_mix_kernels_with_pytorch_and_take_tritons_configs():
    x, configs = ramp(N), tilewright.space(BLOCK=[32, 128], num_warps=[1, 2])

    def sum_of_roots(config):
        roots, total = doubled(x, config.kwargs["BLOCK"]).sqrt(), zeros(1)
        atomic_sum[(triton.cdiv(N, config.kwargs["BLOCK"]),)](
            roots, total, N, **config.all_kwargs()
        )
        return {"roots": roots, "total": total}

    def reference():
        return {"roots": (2 * x).sqrt(), "total": (2 * x).sqrt().sum()[None]}

    for verify in (True, False, reference):
        result = tune(sum_of_roots, configs, verify=verify)
        assert any(result.best is config for config in configs)
        assert {trial.status for trial in result.trials} <= {"ok", "skipped"}


@pytest.mark.alone
@pytest.mark.parametrize("waits", [False, True])
def test_pythons_time_is_not_counted(waits):
    work = Repeating()

    def slow_host(config):
        out = work(config)
        if waits:
            out.sum().item()
        time.sleep(0.2 * (config["repeats"] == 1))
        return out + 1

    result = tune(slow_host, repeats(16, 1))
    assert result.best == {"repeats": 1} and result.time_us < 100_000


def test_pytorchs_time_is_counted():
    x, square = ramp(N), torch.ones(1024, 1024, device=WHERE)

    def work(config):
        for _ in range(config["products"]):
            square @ square
        return doubled(x, 128)

    result = tune(work, [{"products": 4}, {"products": 0}])
    assert result.trials[0].time_us > 2 * result.trials[1].time_us


def test_every_call_starts_from_the_callers_memory_and_leaves_it_so():
    pool, counter, hidden, starts = ramp(2 * N), zeros(1), torch.zeros(1), set()
    state = torch.get_rng_state()

    def in_place(config):
        starts.add((pool.sum().item(), counter.item(), hidden.item(), torch.rand(1).item()))
        add_one[(triton.cdiv(N + 5, config["BLOCK"]),)](pool[:N], N + 5, **config)  # and beyond
        counter.add_(1)
        hidden.numpy()[0] += 1

    tune(in_place, SIZES, mutates=[hidden])
    assert len(starts) == 1 and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(pool, ramp(2 * N)) and counter.item() == hidden.item() == 0


@pytest.mark.parametrize("in_operator", [False, True])
def test_what_a_function_computes_once_and_keeps_is_not_undone(in_operator):
    x, kept = ramp(N), []

    def with_table(x: torch.Tensor, block: int) -> torch.Tensor:
        if not kept:
            kept.append(doubled(x, 128))
        return doubled(kept[0], block)

    if in_operator:
        with_table = torch.library.custom_op("tests::with_table", with_table, mutates_args=())
    tune(lambda config: with_table(x, config["BLOCK"]), SIZES, verify=lambda: 4 * x)
    assert torch.equal(kept[0], 2 * x)


@pytest.mark.parametrize("form", ["returned", "the caller's", "not returned"])
@pytest.mark.parametrize("has_reference", [False, True])
def test_a_fast_config_that_skips_its_tail_loses(form, has_reference, caplog):
    x, given = ramp(N), zeros(N)

    def work(config):
        out = torch.empty_like(x) if form == "returned" else given
        for _ in range(config["repeats"]):
            double[(config["programs"],)](x, out, N, BLOCK=64)
        return None if form == "not returned" else out

    def reference():
        return 2 * x if form != "not returned" else (given.copy_(2 * x), None)[1]

    configs = [{"repeats": 4, "programs": 2}, {"repeats": 1, "programs": 1}]
    result = tune(work, configs, verify=reference if has_reference else True)
    assert result.best is configs[0] and result.trials[1].status == "wrong"
    assert "rejected" in warnings(caplog)[0] and not given.any()
    assert tune(work, configs, verify=False).best is configs[1]


def test_a_majority_outvotes_the_fastest_and_a_tie_is_disputed(caplog):
    x = ramp(N)

    def sums(config):
        out = zeros(1)
        for _ in range(1 if config["SKIP_TAIL"] else 8):
            row_sums[(1,)](x, out, N, **config)
        return out

    configs = [{"BLOCK": 64, "SKIP_TAIL": True}] + [c | {"SKIP_TAIL": False} for c in SIZES]
    assert not tune(sums, configs).best["SKIP_TAIL"]
    caplog.clear()
    tune(sums, configs[:2])
    assert "none has a majority" in warnings(caplog)[0]


def test_outputs_of_another_shape_differ():
    work = Repeating()
    result = tune(lambda c: work(c)[: N - (c["repeats"] == 1)], repeats(1, 6, 7))
    assert result.trials[0].status == "wrong"


def test_a_config_that_raises_is_skipped_and_a_mistake_in_all_is_raised_as_itself():
    x = ramp(N)
    result = tune(lambda c: doubled(x, c["BLOCK"]), [{"BLOCK": 0}, {"BLOCK": 64}])
    failed = result.trials[0]
    assert (failed.status, failed.time_us) == ("launch_error", None)
    assert "ZeroDivisionError" in failed.reason and "launch_error: Zero" in str(result)
    with pytest.raises(KeyError, match="BLOK"):
        tune(lambda c: doubled(x, c["BLOK"]), SIZES)
    with pytest.raises(NoKernelError, match="output 0 differs from the reference"):
        tune(lambda c: doubled(x, c["BLOCK"]), SIZES, verify=lambda: 3 * x)
    with pytest.raises(ArgumentError, match="verify raised TypeError"):
        tune(lambda c: doubled(x, c["BLOCK"]), SIZES, verify=lambda config: x)


def test_a_function_may_hold_tuned_kernels_our_ops_and_a_backward_pass():
    x, square = ramp(N), torch.eye(16, device=WHERE, requires_grad=True)
    inner = tilewright.autotune(blocks(64, 128), ["n"])(add_one)

    def work(config):
        inner[lambda values: (triton.cdiv(N, values["BLOCK"]),)](x, N)
        (gradient,) = torch.autograd.grad(ops.mm(square, square).sum(), square)
        return doubled(x, config["BLOCK"]), gradient

    with tilewright.settings(effort="quick", backends="torch"):
        tune(work, SIZES, verify=lambda: (2 * (x + 1), torch.full_like(square, 2)))
    assert torch.equal(x, ramp(N))


def test_a_result_is_stored_only_under_a_key(store, command):
    work, configs = Repeating(), repeats(8, 1)
    tune(work, configs)
    assert not store.exists()
    first = tune(work, configs, key={"n": N, "dtype": torch.float32})
    work.seen.clear()
    again = tune(work, configs, key={"dtype": torch.float32, "n": N})
    assert not work.seen and again.source == "stored" and again.best is configs[1]
    assert again.time_us == pytest.approx(first.time_us, abs=1e-3) and len(again.trials) == 2
    assert "Repeating(n=100, dtype=torch.float32)" in command("cache list")[1]
    assert command(f"report -o {store}/report.html")[0] == 0


def test_a_name_says_which_functions_are_the_same():
    work, configs = Repeating(), repeats(8, 1)
    one = lambda config: work(config)  # noqa: E731
    other = lambda config: work(config) + 1  # noqa: E731
    sources = [
        tune(function, configs, key={}, name=name).source
        for name in (None, "same")
        for function in (one, other)
    ]
    assert sources == ["measured", "measured", "measured", "stored"]
    assert tune(functools.partial(one), configs, key={}).source == "stored"


def test_editing_a_kernel_that_the_function_reaches_drops_its_result(tmp_path):
    body = """
    import helper
    work = lambda config: helper.wrapper(config["BLOCK"])
    print(tilewright.tune(work, [{"BLOCK": 8}], key={}, name="work").source)
    """
    helper = """
    @triton.jit
    def fill(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), {})  # {}
    def wrapper(block):
        fill[(1,)](x := zeros(block), block)
        return x
    """
    main, sources = script(tmp_path, body), []
    for edit in ((1, "one"), (1, "another comment"), (20, "one")):
        script(tmp_path, helper.format(*edit), "helper.py")
        sources.append(run_python(main).stdout.strip())
    assert sources == ["measured", "stored", "measured"]


def test_a_large_space_starts_from_the_first_config_and_from_nearby_keys():
    work, configs = Repeating(), repeats(9, *range(20, 0, -1))
    tune(work, repeats(9, 1), key={"n": 64})
    work.seen.clear()
    result = tune(work, configs, key={"n": 100}, max_trials=2)
    assert set(work.seen) == {9, 1} and result.best == {"repeats": 1}


def test_a_time_budget_ends_the_search():
    assert len(tune(Repeating(), repeats(*range(1, 40)), time_budget_s=1e-3).trials) < 39


def test_the_modes_apply(command, tmp_path):
    work, configs = Repeating(), repeats(8, 1)

    def under(mode, n, **settings):
        with tilewright.settings(mode=mode, **settings):
            return tune(work, configs, key={"n": n} if n else None)

    guess = under("predict", 1)
    assert (guess.best, guess.time_us, guess.trials) == (configs[0], None, [])
    assert "predicted" in str(guess)
    for n, cause in ((1, "has not been tuned"), (None, "has no key")):
        with pytest.raises(NotTunedError, match=cause):
            under("frozen", n)
    assert under("background", 1).source == "predicted"
    while under("background", 1).source == "predicted":
        time.sleep(0.05)
    assert under("predict", 2).best is configs[1]
    command(f"cache export {tmp_path}/bundle.jsonl")
    shipped = under("frozen", 1, store=tmp_path / "empty", bundle=tmp_path / "bundle.jsonl")
    assert shipped.best is configs[1]


def test_deterministic_mode_takes_the_first_config_that_is_right():
    torch.use_deterministic_algorithms(True)
    try:
        assert tune(Repeating(), repeats(8, 1)).best == {"repeats": 8}
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"function": double}, "a Python function that takes a config"),
        ({"configs": []}, "configs is empty"),
        ({"configs": {"BLOCK": [16, 32]}}, "a list of triton.Config or of dicts"),
        ({"configs": [16, 32]}, "a triton.Config or a dict, not 16"),
        ({"key": ["n"]}, "key looks like"),
        ({"key": {"x": torch.ones(())}}, r"key\['x'\] must be a number"),
        ({"name": 3}, "name must be a string"),
        ({"mutates": ["out"]}, "mutates must hold tensors"),
        ({"verify": "yes"}, "verify must be"),
        ({"max_trials": 0}, "max_trials must be"),
    ],
)
def test_bad_arguments_are_refused(changes, cause):
    with pytest.raises(ArgumentError, match=cause):
        tune(**{"function": print, "configs": SIZES} | changes)


def test_the_workers_compile_every_kernel_and_a_config_that_does_not_compile_is_skipped(tmp_path):
    body = """
    import time

    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    x, kept, left = ramp(256), zeros(256), []

    def work(config):
        try:
            double[(1,)](x, out := torch.empty_like(x), 256, **config)
        except Exception:
            left.append(config)
            raise
        add_one[(1,)](out.sqrt(), 256, **config)
        add_one[(1,)](kept, 256, BLOCK=256)

    configs = [{"BLOCK": 256}, {"BLOCK": 512}, {"BLOCK": 300}]
    with tilewright.settings(mode="predict"):
        assert tilewright.tune(work, configs[::-1]).best == configs[1]
    with tilewright.settings(mode="background"):
        while (result := tilewright.tune(work, configs, verify=False)).source == "predicted":
            time.sleep(0.05)
    assert [t.status for t in result.trials] == ["ok", "ok", "compile_error"], result
    configs = [{"BLOCK": 256, "num_warps": warps} for warps in (1, 2)]
    assert [t.status for t in tilewright.tune(work, configs).trials] == ["ok", "ok"]
    assert hits == [True] * 8, hits
    assert left and all(config == {"BLOCK": 300} for config in left) and not kept.any()

    def independent(config):
        try:
            double[(1,)](x, kept, 256, **config)
        finally:
            compiles.append(tilewright.stats().compiles)
            add_one[(1,)](kept, 256, **config)

    compiles = []
    tilewright.tune(independent, [{"BLOCK": 1024}, {"BLOCK": 2048}])
    assert sorted(set(compiles))[-2:] == [compiles[-1] - 1, compiles[-1]]
    assert compiles.count(compiles[-1] - 1) == 1  # both began compiling in one call
    assert "torch._dynamo" not in sys.modules
    """
    path = script(tmp_path, body, compiles=True)
    done = run_python(path, TRITON_CACHE_DIR=str(tmp_path / "triton"))
    assert done.returncode == 0, done.stderr
