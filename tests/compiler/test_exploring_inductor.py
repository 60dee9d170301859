"""The backend explores the kernels that Inductor generates."""

import pytest
import torch
from backend_passes import generating_triton
from helpers import WHERE, randn
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import tilewright
from tilewright._compiler import group_norm
from tilewright._compiler.exploring import first_launch, space
from tilewright._compiler.exploring.space import OWN
from tilewright._core.store import catalogue
from tilewright._core.trial import Status
from tilewright._torch import generated_kernels
from tilewright._torch.generated_kernels import GeneratedKernel

FP32 = torch.float32
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler")]


@pytest.fixture(autouse=True)
def _small_kernels_count(monkeypatch):
    monkeypatch.setattr(first_launch, "MIN_ELEMENTS", 2**12)
    monkeypatch.setattr(space, "has_nothing_to_gain", lambda *_: False)
    with generating_triton():
        yield


def compiled(function, **options):
    """As in a new process, but for the caches on disk."""
    torch.compiler.reset()
    PyCodeCache.cache_clear()
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def launched_configs():
    """Gives the config of each kernel that the loaded graphs now launch."""
    wrappers = [vars(module) for module in PyCodeCache.modules if hasattr(module, "call")]
    kernels = [GeneratedKernel.of(value) for names in wrappers for value in names.values()]
    tuners = [kernel.autotuner for kernel in kernels if kernel]
    configs = [each.launchers[0].config if each.launchers else each.configs[0] for each in tuners]
    return [{**config.kwargs, "num_warps": config.num_warps} for config in configs]


def entries(store):
    return list(catalogue.entries(store))


def column_sums(x):
    return (x * x).sum(0)


def test_a_reduction_is_explored_once_and_its_winner_launched(store):
    x, before = randn(100, 256, dtype=FP32), tilewright.stats().searches
    function = compiled(column_sums)
    first = function(x)
    torch.testing.assert_close(first, column_sums(x))
    assert torch.equal(function(x), first)
    (entry,) = entries(store)
    assert len(entry.trials) > 2 and {t.status for t in entry.trials.values()} == {Status.OK}
    configs = launched_configs()
    (winner,) = entry.winners.values()
    assert winner == OWN or dict(winner.params) in configs

    for mode in ("tune", "frozen", "serve"):
        with tilewright.settings(mode=mode):
            torch.testing.assert_close(compiled(column_sums)(x), first)
        assert winner == OWN or launched_configs() == configs
    assert tilewright.stats().searches == before + 1


@pytest.mark.parametrize("asked", [{"mode": "frozen"}, {"mode": "predict"}, {"explore": False}])
def test_nothing_is_explored_or_missed(asked, store):
    x, before = randn(100, 256, dtype=FP32), tilewright.stats()
    with tilewright.settings(**asked):
        torch.testing.assert_close(compiled(column_sums)(x), column_sums(x))
    assert not entries(store) and tilewright.stats() == before


def test_plain_inductor_is_left_alone(store):
    x = randn(100, 256, dtype=FP32)
    compiled(torch.relu)(x)
    _, (code,) = run_and_get_code(torch.compile(column_sums), x)
    assert "tilewright" not in code and len(entries(store)) == 1


def test_an_update_in_place_is_made_once(store):
    def step(weights, gradient):
        weights.sub_(gradient * 0.5)

    weights, gradient = randn(2, 64, 128, dtype=FP32)
    weights, gradient = weights.clone(), gradient.clone()
    expected = weights - gradient * 0.5
    compiled(step)(weights, gradient)
    torch.testing.assert_close(weights, expected)
    assert len(entries(store)[0].trials) > 2


def test_a_backward_pass_has_the_callers_settings(store, tmp_path):
    x = randn(64, 128, dtype=FP32).requires_grad_()
    with tilewright.settings(store=tmp_path / "other"):
        result = compiled(torch.sin)(x)
    result.backward(torch.ones_like(x))
    torch.testing.assert_close(x.grad, x.cos())
    assert not entries(store) and len(entries(tmp_path / "other")) == 2


def test_a_config_with_other_results_cannot_win(store, monkeypatch, tmp_path):
    """The planted fault stands for a miscompilation, and makes the kernel faster too."""
    stock = GeneratedKernel._reader

    def planting(self, knobs):
        read = stock(self, knobs)
        if knobs["XBLOCK"] != 128:
            return read
        source = open(read.args[0]).read().replace("r0_numel = 100", "r0_numel = 4")  # noqa: SIM115
        (path := tmp_path / "planted.py").write_text(source)
        return type(read)(generated_kernels._read_with_config, str(path), *read.args[1:])

    monkeypatch.setattr(GeneratedKernel, "_reader", planting)
    x = randn(100, 256, dtype=FP32)
    torch.testing.assert_close(compiled(column_sums)(x), column_sums(x))
    wrong = [c for c, trial in entries(store)[0].trials.items() if trial.status is Status.WRONG]
    assert [dict(candidate.params)["XBLOCK"] for candidate in wrong] == [128]


def test_symbolic_sizes_keep_the_winner(store):
    function = compiled(column_sums, dynamic=True)
    for rows, columns in [(100, 256), (3, 5), (37, 131)]:
        x = randn(rows, columns, dtype=FP32)
        torch.testing.assert_close(function(x), column_sums(x))
    assert len(entries(store)) == 1


def test_counters_are_stepped_by_one_launch():
    def count(*counters):
        for counter in counters:
            counter.add_(1)

    counters = [torch.tensor(start, device=WHERE) for start in (0, 7, 2)]
    _, (code,) = run_and_get_code(function := compiled(count), *counters)
    function(*counters)
    assert list(map(int, counters)) == [2, 9, 4]
    assert code.count(".run(") == 1


def test_the_results_ship_in_a_bundle(store, command, tmp_path):
    x, bundle = randn(100, 256, dtype=FP32), tmp_path / "tuned.jsonl"
    compiled(column_sums)(x)
    configs = launched_configs()
    for line in ("list", f"export {bundle}", f"diff {bundle} {store}", "prune --stale"):
        status, out, error = command(f"cache {line}")
        assert status == 0 and (line != "list" or "triton_red_fused" in out), error
    assert len(entries(store)) == 1
    with tilewright.settings(mode="frozen", bundle=bundle, store=tmp_path / "empty"):
        tilewright.warm_up()
        torch.testing.assert_close(compiled(column_sums)(x), column_sums(x))
    assert OWN in entries(store)[0].winners.values() or launched_configs() == configs


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_group_norm_on_channels_last_gains(store, mode, monkeypatch):
    monkeypatch.setattr(group_norm, "MIN_ELEMENTS", 2**40)  # which would leave little to gain

    def normed(x):
        return functional.silu(functional.group_norm(x, 32))

    x = randn(1, 128, 512, 512, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    function = compiled(normed, mode=mode)
    for _ in range(3):
        torch.testing.assert_close(function(x).float(), normed(x.float()), rtol=1e-2, atol=1e-2)
    times_us = [
        (entry.trials[OWN].time_us, entry.trials[winner].time_us)
        for entry in entries(store)
        for winner in entry.winners.values()
    ]
    before_us, after_us = map(sum, zip(*times_us, strict=True))
    assert before_us > 1.1 * after_us
