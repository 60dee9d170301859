"""What `cache export` writes runs with no tilewright and no timing, and only where it is right."""

import ast
import importlib.util
import json
import os
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from helpers import FIXTURES, WHERE, run_python
from user_kernels import Judge, add_one, blocks, cover, double, ramp, row_sums, winner, zeros

import tilewright
from tilewright._core.store import catalogue

FLA = Path(os.environ.get("ENGINES_FOLDER", "nowhere"), "fla/ops/utils/cache.py")


@triton.jit
def one_block(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def wide_enough(configs, arguments, **_):
    return [config for config in configs if config.kwargs["BLOCK"] >= arguments["n"]]


PRUNED = {"prune_configs_by": {"early_config_prune": wide_enough}}


def tune(times_by_size, kernel=double, **options):
    """Tunes each size, with the given time for each block."""
    for n, times in times_by_size.items():
        judge = Judge(times.get)
        judge.double(judge.tuned(kernel, blocks(*times), **options), n)


def launched(kernel, n, **keywords):
    x, out = ramp(n), zeros(n)
    kernel[cover(n)](x, out, n, **keywords)
    assert torch.equal(out, 2 * x)
    return winner(kernel)


@pytest.fixture
def export(command, tmp_path):
    def export(options=""):
        status, out, error = command(f"cache export {tmp_path}/tuned.py {options}")
        assert status == 0, error
        spec = importlib.util.spec_from_file_location("tuned", tmp_path / "tuned.py")
        module = importlib.util.module_from_spec(spec)
        exec(compile(Path(spec.origin).read_text(), spec.origin, "exec"), vars(module))
        module.said = out
        return module

    return export


@pytest.fixture
def refusal(command, tmp_path):
    def refusal(options=""):
        status, _, error = command(f"cache export {tmp_path}/tuned.py {options}")
        assert status == 2
        return error

    return refusal


def as_if_on(store, name, arch):
    """Gives a store's results, as another card would have stored them."""
    card = {"name": name, "arch": arch, "sm_count": 108}
    return [replace(entry, key=entry.key | {"device": card}) for entry in catalogue.entries(store)]


def test_a_library_runs_from_the_file_with_no_tilewright_and_no_timing(export, tmp_path):
    tune({64: {16: 1, 64: 2, 256: 3}, 1024: {16: 3, 64: 2, 256: 1}})
    judge = Judge()
    judge.tuned(add_one, blocks(32, 128))[judge.grid(300)](zeros(300), 300)
    assert export().said.splitlines()[:2] == [
        "add_one: 1 config for 1 key",
        "double: 2 configs for 2 keys",
    ]
    tree = ast.parse((tmp_path / "tuned.py").read_text())
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert [*map(ast.unparse, imports)] == ["import torch", "import triton"]
    (tmp_path / "library.py").write_text(f"""
import sys
sys.modules["tilewright"] = None
import torch, triton, triton.language as tl
from tuned import config_for, tuned
triton.runtime.Autotuner._bench = None

@tuned
@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)

@triton.heuristics({{"EVEN": lambda given: given["n"] % 16 == 0}})
@tuned
@triton.jit
def double(x, out, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

for n in (1, 200, 300, 300, 5000):
    x, out = torch.zeros(n, device="{WHERE}"), torch.zeros(n, device="{WHERE}")
    grid = lambda config: (triton.cdiv(n, config["BLOCK"]),)
    add_one[grid](x, n)
    double[grid](x, n=n, out=out)
    assert (out == 2).all() and add_one.best_config.kwargs == {{"BLOCK": 128}}
    assert double.fn.best_config.kwargs["BLOCK"] == config_for("double", n=n)["BLOCK"]
    print(config_for("double", n=n, x=x)["BLOCK"])
""")
    done = run_python(str(tmp_path / "library.py"))
    assert done.stdout.split() == ["16", "16", "256", "256", "256"], done.stderr


def test_it_ships_the_fewest_configs_that_are_within_a_hundredth(export):
    """Taking the config that serves the most keys first would end with three."""
    close = {16: (1, 2, 3), 32: (4, 5, 6), 64: (2, 3, 4, 5)}
    times = {n: {b: 1.008 if n in keys else 1.02 for b, keys in close.items()} for n in range(1, 7)}
    tune({n: each | {128 << n: 1.0} for n, each in times.items()})
    shipped = export()
    assert [shipped.config_for("double", n=n)["BLOCK"] for n in times] == [16] * 3 + [32] * 3
    assert shipped.config_for("double", n=1) == {"BLOCK": 16, "num_warps": 4, "num_stages": 3}
    with pytest.raises(TypeError, match="needs the value of n"):
        shipped.config_for("double", m=1)
    with pytest.raises(LookupError, match="this file has double"):
        shipped.tuned(add_one)


def test_a_size_just_past_a_power_of_two_takes_the_next_ones_config(export):
    tune({64: {16: 1, 32: 2}, 128: {16: 2, 32: 1}})
    config_for = export().config_for
    assert [config_for("double", n=n)["BLOCK"] for n in (1, 64, 65, 128, 999)] == [
        16,
        16,
        32,
        32,
        32,
    ]


def test_types_tell_keys_apart(export):
    for dtype, best in ((torch.float32, 16), (torch.float16, 64)):
        judge = Judge(lambda block, best=best: 1 + (block != best))
        out = zeros(100, dtype=dtype)
        judge.tuned(double, blocks(16, 64))[judge.grid(100)](ramp(100), out, 100)
    shipped = export()
    assert shipped.config_for("double", n=90, out=torch.float16)["BLOCK"] == 64
    assert launched(shipped.tuned(double), 90) == 16


def test_a_config_that_disagrees_or_has_left_the_list_is_never_shipped(export):
    x = torch.ones(2, 96, device=WHERE)
    for sizes in ((8, 16, 32, 64), (8, 16, 64)):
        judge = Judge({8: 2, 16: 1.5, 32: 1, 64: 1.505}.get)
        kernel = judge.tuned(row_sums, blocks(*sizes))
        kernel[judge.grid(programs=2)](x, zeros(2), 96, SKIP_TAIL=True)
        assert export().config_for("row_sums", n=96)["BLOCK"] == sizes[-2]


def test_a_kernel_whose_configs_suit_only_some_sizes_needs_its_pruner(export, refusal, store):
    times = {16: 1, 64: 2, 128: 3, 256: 4}
    tune({10: times, 50: times}, one_block)
    assert "is right for some keys and wrong for one_block(n=50)" in refusal()

    shutil.rmtree(store)
    tune({10: times, 50: times}, one_block, **PRUNED)
    shipped = export()
    with pytest.raises(TypeError, match="give @tuned its prune_configs_by"):
        shipped.tuned(one_block)
    assert shipped.config_for("one_block", n=10)["BLOCK"] == 16
    with pytest.raises(LookupError, match="config_for cannot apply"):
        shipped.config_for("one_block", n=20)
    kernel = shipped.tuned(blocks(*times), ["n"], **PRUNED)(one_block)
    assert [launched(kernel, n) for n in (12, 20, 200)] == [16, 64, 256]
    with pytest.raises(LookupError, match="the pruner leaves no config"):
        launched(shipped.tuned(**PRUNED)(one_block), 200)


def test_a_configs_hook_runs_and_a_config_that_does_not_fit_gives_way(export):
    warps = []

    def hook(arguments):
        warps.append(arguments["num_warps"])
        if arguments["BLOCK"] > 16 and arguments["n"] > 1000:
            raise triton.OutOfResources(2, 1, "shared memory")

    for n, score in ((10, lambda block: block), (500, lambda block: 1 / block)):
        judge = Judge(score)
        judge.double(judge.tuned(double, blocks(16, 256, pre_hook=hook)), n)
    shipped = export()
    with pytest.raises(TypeError, match="have a pre_hook"):
        shipped.tuned(double)
    kernel = shipped.tuned(configs=blocks(16, pre_hook=hook))(double)
    assert [launched(kernel, n, num_warps=8) for n in (600, 1001, 1001)] == [256, 16, 16]
    assert launched(kernel, 1002) == 16 and warps[-4:] == [8, 8, 4, 4]
    with pytest.raises(TypeError, match="passes BLOCK, which is tuned"):
        launched(kernel, 7, BLOCK=8)


def test_an_invented_tile_is_shipped_only_on_the_authors_word(export):
    judge = Judge(lambda block: 1 + max(block / 64, 64 / block))
    judge.double(judge.tuned(double, blocks(32), explore=True))
    shipped = export()
    assert shipped.config_for("double", n=100)["BLOCK"] == 32 and "--trust-tiles" in shipped.said
    shipped = export("--trust-tiles")
    (group,) = next(iter(shipped.KERNELS["double"]["cards"].values()))
    assert group["config"]["BLOCK"] == 64 and group["invented"] and "--trust" not in shipped.said


def test_the_same_decorator_tunes_again(export, tmp_path):
    tune({100: {16: 1, 64: 2}})
    shipped, judge = export(), Judge()
    kernel = shipped.tuned(blocks(16, 128), ["n"], do_bench=judge)(double)
    assert judge.double(kernel) == [] and winner(kernel) == 16
    shipped.AUTOTUNE = tilewright.autotune
    with tilewright.settings(store=tmp_path / "new"):
        assert judge.double(kernel) == [16, 128]
    assert export(f"--store {tmp_path}/new").config_for("double", n=100)["BLOCK"] == 128


def test_each_card_adds_its_own_and_an_unknown_card_takes_the_most_similar(
    export, refusal, store, tmp_path, monkeypatch
):
    for name, arch, best in (("A100", 80, 16), ("H100", 90, 64), ("MI300X", "gfx942", 256)):
        tune({100: {16: 2, 64: 2, 256: 2} | {best: 1}})
        catalogue.merge(tmp_path / name, as_if_on(store, name, arch))
        shutil.rmtree(store)
        shipped = export(f"--store {tmp_path / name}")
    for name, major, minor, best in (("A100", 8, 0, 16), ("H200", 9, 0, 64), ("B200", 10, 0, 64)):
        card = SimpleNamespace(name=name, major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, card=card: card)
        shipped._current_device = lambda name=name: name
        assert shipped.config_for("double", n=100)["BLOCK"] == best
    monkeypatch.undo()

    before, judge = (tmp_path / "tuned.py").read_text(), Judge()
    with tilewright.settings(store=store):
        judge.double(judge.tuned(double, blocks(16, 64), key=()))
    assert "with another key" in refusal(f"--store {store}")
    assert (tmp_path / "tuned.py").read_text() == before


def test_a_functions_names_and_values_stay_text(export):
    name, text = 'f"""\n{tables}', "'\"\\\né"
    configs = [{"rows": 1, text: text}, {"rows": 2, text: text}]
    result = tilewright.tune(lambda _: ramp(4), configs, key={text: text, "m": 4}, name=name)
    for _ in range(2):  # the second reads the first
        assert export().config_for(name, **{text: text, "m": 9}).keys() == result.best.keys()
    assert export().config_for(name, **{text: text, "m": 9})[text] == text


@pytest.mark.parametrize(
    ("configs", "key", "cause"),
    [
        (blocks(16, 32), ["x"], "its key has x, which is no number"),
        ([*blocks(16), *blocks(32, pre_hook=len)], ["n"], "different pre_hooks"),
    ],
)
def test_what_cannot_be_written_is_left_out_by_name(configs, key, cause, export):
    tune({100: {16: 1, 32: 2}})
    tilewright.autotune(configs, key)(add_one)[cover(8)](zeros(8), 8)
    shipped = export()
    assert [*shipped.KERNELS] == ["double"]
    assert "Left out add_one" in shipped.said and cause in shipped.said


def test_a_file_of_someone_elses_is_left_as_it_was(refusal, tmp_path):
    assert "no results of your own kernels" in refusal()
    assert "must be one of bundle, python, fla" in refusal("--format yaml")
    assert "release 0.1" in refusal(f"--store {FIXTURES}/released/fc77fb8-bundle.jsonl")
    tune({100: {16: 1, 32: 2}})
    for text, cause in (
        ("import os\n", "lacks the tables"),
        ("<<<<<<< HEAD\n", "tuned.py, line 1"),
    ):
        (tmp_path / "tuned.py").write_text(text)
        assert cause in refusal() and (tmp_path / "tuned.py").read_text() == text


@pytest.mark.skipif(not FLA.exists(), reason="needs fla-core in ENGINES_FOLDER")
def test_flas_own_loader_reads_the_folder_and_then_times_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FLA_CACHE_MODE", "strict")
    monkeypatch.setenv("FLA_CONFIG_DIR", str(folder := tmp_path / "configs"))
    decorator, judge = runpy.run_path(str(FLA))["fla_cache_autotune"], Judge()

    def first_step():
        kernel, judge.judged = decorator(blocks(16, 64), ["n"], do_bench=judge)(double), []
        out = zeros(100, dtype=torch.float16)
        kernel[judge.grid(100)](n=100, out=out, x=ramp(100))  # an order that is part of its key
        assert torch.equal(out, 2 * ramp(100).half()) and winner(kernel) == 64
        return sorted(judge.judged)

    tilewright.install()
    try:
        assert first_step() == [16, 64]
    finally:
        tilewright.uninstall()
    folder.mkdir()
    theirs = {"other": {"autotune_key": [1], "config": {}}}
    (folder / "double.json").write_text(json.dumps({"autotune_entries": theirs}))
    assert command(f"cache export {folder} --format fla")[0] == 0
    assert first_step() == []
    assert len(json.loads((folder / "double.json").read_text())["autotune_entries"]) == 2
