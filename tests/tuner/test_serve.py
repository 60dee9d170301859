"""Row buckets for eager calls, `serve` mode, `stats` and `warm_up`."""

import logging
import random
from collections import Counter

import pytest
import torch
import triton
import triton.language as tl
from helpers import WHERE, assert_right, exact, randn, run_python
from torch.nn import functional

import tilewright
from tilewright import ops
from tilewright._autotune.lookup import known_winner
from tilewright._core import settings
from tilewright._core.device import DEVICES
from tilewright._core.search import buckets
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Trial
from tilewright._serving.warm_up import plans_of
from tilewright._tuner import policy
from tilewright._tuner.buckets import HERE, _among_winners, bucket_of, shipped, shipped_ranking
from tilewright._tuner.keys import store_key
from tilewright._tuner.op import OpTunable
from tilewright.ops._framework import watching
from tilewright.ops._framework.inspection import task_of

pytestmark = pytest.mark.private_api

H100 = DEVICES["h100"]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")


@pytest.fixture
def counted():
    """Gives the searches and misses since it was last called."""
    seen = [tilewright.stats()]

    def since():
        seen.append(tilewright.stats())
        return seen[-1].searches - seen[-2].searches, seen[-1].misses - seen[-2].misses

    return since


def linear(rows, weight):
    x = randn(rows, weight.shape[1])
    assert_right(ops.linear(x, weight), exact(x, weight.T))


def stored_rows(store):
    return sorted(entry.key["problem"]["out"]["shape"][1] for entry in catalogue.entries(store))


def test_with_buckets_similar_row_counts_share_a_search(store, counted, monkeypatch):
    weight = randn(24, 32, scale=0.2)
    with tilewright.settings(buckets=True):
        for rows in (3, 9, 16, 17, 30):
            linear(rows, weight)
    assert counted() == (2, 0) and stored_rows(store) == [16, 32]
    monkeypatch.setenv("TILEWRIGHT_BUCKETS", "1")
    linear(5, weight)
    with tilewright.settings(buckets=False):
        linear(5, weight)
    assert counted() == (1, 0) and stored_rows(store) == [5, 16, 32]
    monkeypatch.setenv("TILEWRIGHT_BUCKETS", "maybe")
    with pytest.raises(tilewright.ArgumentError, match="TILEWRIGHT_BUCKETS must be one of 1, true"):
        linear(5, weight)


def test_a_weights_gradient_has_buckets_along_the_rows_that_it_sums(counted):
    gate, up = (randn(24, 32, scale=0.2).requires_grad_() for _ in range(2))
    for rows, searches in ((9, 4), (13, 0)):
        x = randn(rows, 32)
        with tilewright.settings(buckets=True):
            total = ops.linear(x, gate).sum() + ops.gated_linear(x, gate, up).sum()
        total.backward()
        assert counted() == (searches, 0)


def test_one_hint_names_the_setting(caplog, monkeypatch):
    monkeypatch.setattr(watching, "_searches", Counter())
    for width in (8, 16, 24, 32):  # four layers, searched once each
        linear(4, randn(width, 16, scale=0.2))
    assert not caplog.records
    for rows in range(2, 10):
        linear(rows, randn(40, 16, scale=0.2))
    (hint,) = caplog.records
    assert "5x40x16" in hint.getMessage() and "TILEWRIGHT_BUCKETS=1" in hint.getMessage()


def test_the_gradients_of_different_weights_give_no_hint(caplog, monkeypatch):
    monkeypatch.setattr(watching, "_searches", Counter())
    for width in (8, 24, 32, 40):
        weight = randn(width, 16, scale=0.2).requires_grad_()
        ops.linear(randn(4, 16), weight).sum().backward()
    assert not caplog.records


def test_frozen_mode_says_when_a_bucket_would_do(counted):
    linear(16, weight := randn(24, 32, scale=0.2))
    with tilewright.settings(mode="frozen"):
        with pytest.raises(tilewright.NotTunedError, match="set TILEWRIGHT_BUCKETS=1"):
            linear(9, weight)
        with tilewright.settings(buckets=True):
            linear(9, weight)
            with pytest.raises(tilewright.NotTunedError, match="the bucket of matmul 20x"):
                linear(20, weight)
    assert counted() == (1, 2)


@pytest.mark.parametrize("backends", ["triton", "triton,torch"])
def test_with_nothing_stored_each_call_is_pytorchs_and_a_miss(backends, store, counted):
    x, gate, up, bias = randn(5, 32), randn(24, 32), randn(24, 32), randn(24)
    image, taps = randn(2, 8, 5, 5), randn(8, 8, 3, 3)
    pairs = [
        (lambda: ops.mm(x, gate.T), x @ gate.T),
        (lambda: ops.linear(x, up, bias, activation="relu"), functional.linear(x, up, bias).relu()),
        (lambda: ops.gated_linear(x, gate, up), functional.silu(x @ gate.T) * (x @ up.T)),
        (lambda: ops.conv2d(image, taps), functional.conv2d(image, taps)),
    ]
    compiles = tilewright.stats().compiles
    with tilewright.settings(mode="serve", backends=backends):
        assert all(torch.equal(ours(), theirs) for ours, theirs in pairs * 3)
        assert counted() == (0, 12)
        assert tilewright.explain(ops.gated_linear, x, gate, up).choice.backend == "torch"
        ops.mm(x.double(), gate.T.double())
    assert tilewright.stats().compiles == compiles and not store.exists()


def test_misses_feed_the_next_tune(command, tmp_path, counted):
    weight, missed = randn(56, 48, scale=0.2), tmp_path / "missed.jsonl"
    with tilewright.settings(mode="serve"):
        for rows in (1, 9, 12):
            linear(rows, weight)
    assert counted() == (0, 3)
    for _ in range(2):
        tilewright.stats(misses_to=missed)
    lines = [line for line in missed.read_text().splitlines() if "[1,48,56]" in line]
    missed.write_text("\n".join(lines))  # other tests have missed too
    assert len(lines) == 2 and command(f"tune {missed} --mode serve")[0] == 1
    assert command(f"tune {missed}")[0] == command(f"cache export {tmp_path / 'b'}")[0] == 0
    counted()
    with tilewright.settings(mode="serve", bundle=tmp_path / "b", store=tmp_path / "empty"):
        tilewright.warm_up()
        for rows in (1, 2, 9, 16):
            linear(rows, weight)
    assert counted() == (0, 0)
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(tilewright.ArgumentError, match="not added to"):
        tilewright.stats(misses_to=notes)


@pytest.mark.parametrize("damage", ["missing", "no bundle", "a bad line"])
def test_a_bad_bundle_stops_the_warm_up_but_no_request(damage, store, tmp_path, caplog, counted):
    linear(16, weight := randn(24, 32, scale=0.2))
    catalogue.export(store, bundle := tmp_path / "bundle", bool)
    bundle.write_text(bundle.read_text().replace('"trials"', '"t"') * (damage != "no bundle"))
    if damage == "missing":
        bundle.unlink()
    with tilewright.settings(mode="serve", bundle=bundle, store=tmp_path / "empty"):
        with pytest.raises(tilewright.ArgumentError, match="bundle"):
            tilewright.warm_up()
        linear(9, weight), linear(16, weight)
    assert counted() == (1, 2) and len(caplog.records) == 1


def test_warming_up_says_if_the_bundle_is_for_another_card(store, tmp_path, caplog):
    store_made_up_results("linear", store, sizes=[16])
    catalogue.export(store, tmp_path / "bundle", bool)
    with tilewright.settings(bundle=tmp_path / "bundle"):
        tilewright.warm_up()
    assert [r.levelno for r in caplog.records if "no result for" in r.message] == [logging.WARNING]


def test_a_users_kernel_takes_the_nearest_winner_or_its_first_config(store, counted):
    def kernel():
        @tilewright.autotune(tilewright.space(BLOCK=[4, 256]), key=["count"])
        @triton.jit
        def double(x, count, BLOCK: tl.constexpr):
            places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(x + places, 2 * tl.load(x + places, places < count), places < count)

        return double

    def launch(tuner, count):
        x = torch.ones(count, device=WHERE)
        tuner[lambda config: (triton.cdiv(count, config["BLOCK"]),)](x, count)
        assert x.eq(2).all()
        return tuner.best_config.kwargs["BLOCK"]

    with tilewright.settings(mode="serve"):
        served = kernel()
        assert [launch(served, 200) for _ in range(3)] == [4] * 3 and counted() == (0, 3)
    winner = launch(kernel(), 256)
    with tilewright.settings(mode="serve"):
        assert launch(kernel(), 256) == launch(kernel(), 200) == winner and counted() == (1, 1)
        # A graph is given one config too, or Inductor would time them all.
        traced = known_winner(kernel(), {"x": torch.ones(100, device=WHERE), "count": 100})
        assert traced.kwargs["BLOCK"] == winner and counted() == (0, 1)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


FP8, FP32 = torch.float8_e4m3fn, torch.float32
NORMED = {"b0": empty(2048, 2048), "b1": empty(512, 2048), "norm": empty(2048), "kind": "linears"}
CALLS = {
    "linear": lambda m: {"x": empty(m, 2048), "weight": empty(8192, 2048)},
    "gated_linear": lambda m: (
        {"x": empty(m, 2048), "activation": "silu"}
        | dict.fromkeys(("gate_weight", "up_weight"), empty(8192, 2048))
    ),
    "_fused": lambda m: {"x": empty(m, 2048)} | NORMED,
    "_fused, gate": lambda m: (
        {"x": empty(m, 2048), "norm": empty(2048), "kind": "gate", "activation": "silu"}
        | dict.fromkeys(("b0", "b1"), empty(8192, 2048))
    ),
    "grouped_mm": lambda m: (
        {"a": empty(m, 2048), "b": empty(32, 1536, 2048).mT}
        | {"offs": empty(32, dtype=torch.int32)}
    ),
    "mixed_mm": lambda m: (
        {"a": empty(m, 2048), "b": empty(512, 8192, dtype=torch.int16)} | {"scale": empty(16, 8192)}
    ),
    "scaled_mm": lambda m: (
        {"a": empty(m, 2048, dtype=FP8), "b": empty(8192, 2048, dtype=FP8).T}
        | {"scale_a": empty(m, 1, dtype=FP32), "scale_b": empty(1, 8192, dtype=FP32)}
        | {"out_dtype": torch.bfloat16, "fast_accum": False}
    ),
}


def task_for(name, rows):
    return task_of(name.partition(",")[0], CALLS[name](rows), H100)[0]


def store_made_up_results(op, store, sizes=(1, *buckets.SIDES)):
    """On an H100, one of the model's five best wins, as their times are scattered."""
    draw, scope, _ = random.Random(0), Scope(settings.BACKENDS, "default"), ops.gated_linear
    for rows in sizes:
        task = task_for(op, rows)
        best = task.rank(scope.backends, scope.effort)[:5]
        times_us = {c: us * draw.uniform(0.9, 1.1) for c, us, *_ in best}
        trials = [Trial(c, samples_us=(us,), compile_s=rows % 7) for c, us in times_us.items()]
        winner = min(trials, key=lambda trial: trial.time_us).candidate
        entry = Entry(store_key(task), {t.candidate: t for t in trials}, {scope: winner})
        catalogue.merge(store, [entry])


def served(task):
    """Gives the candidates that a server may run for it. None is compiled."""
    if stored := policy.lookup(OpTunable(task, HERE)):
        return [stored.candidate]
    return [e.candidate for e in shipped_ranking(task, shipped(bucket_of(task)).winners)]


@pytest.mark.oldest_only
@pytest.mark.parametrize("op", CALLS)
def test_warming_up_compiles_every_kernel_that_any_size_takes(op, store):
    def specs(plan):
        return {launch.spec(H100.target) for launch in plan.launches}

    store_made_up_results(op, store)
    with tilewright.settings(mode="serve", effort="default"):
        warmed = set().union(*map(specs, plans_of([*catalogue.entries(store)], H100)))
        for rows in (*range(1, 66), *random.Random(0).sample(range(66, 4097), 50)):
            task = task_for(op, rows)
            for candidate in (*served(task), *task.vendors(has_rivals=True)):
                assert specs(task.plan(candidate)) <= warmed, rows
    assert len(warmed) <= 3 * len(buckets.SIDES)


def test_warming_up_starts_with_the_kernel_that_took_longest_to_compile(store):
    store_made_up_results("linear", store, sizes=(64, 2048, 128))  # in 1, 4 and 2 s
    entries = [*catalogue.entries(store)]
    (slowest,) = (entry.best for entry in entries if entry.best.compile_s == 4)
    with tilewright.settings(mode="serve", effort="default"):
        for order in (entries, entries[::-1]):
            assert next(plans_of(order, H100)) == task_for("linear", 2048).plan(slowest.candidate)


def test_after_warming_up_a_new_length_prices_nothing(store):
    store_made_up_results("linear", store, sizes=(256, 512, 131072))
    _among_winners.cache_clear()
    with tilewright.settings(mode="serve", effort="default"):
        list(plans_of([*catalogue.entries(store)], H100))
        priced = _among_winners.cache_info().misses
        for rows in (129, 255, 257, 300, 383, 447, 511):
            assert served(task_for("linear", rows))
    assert _among_winners.cache_info().misses == priced and 0 < priced < 20


@pytest.mark.gpu
def test_after_warming_up_no_size_compiles(store, tmp_path):
    weight = randn(2048, 1024, scale=0.03)
    with tilewright.settings(buckets=True, effort="default"):
        for rows in (1, *buckets.SIDES[:6]):
            linear(rows, weight)
    served = """
import torch, tilewright
tilewright.warm_up()
before, weight = tilewright.stats(), torch.randn(2048, 1024, device="cuda").half()
for rows in range(1, 513):
    tilewright.ops.linear(weight[:rows].clone(), weight)
assert tilewright.stats() == before and before.compiles, (before, tilewright.stats())
"""
    done = run_python("-c", served, TILEWRIGHT_MODE="serve", TILEWRIGHT_EFFORT="default")
    assert done.returncode == 0, done.stderr
