"""The `buckets` setting, for the integers in the key of a user's kernel."""

import random

import pytest
import triton
from user_kernels import Judge, blocks, double, warnings, winner

import tilewright


def searches():
    return tilewright.stats().searches


def test_random_lengths_search_a_librarys_kernel_once_a_bucket(monkeypatch, caplog):
    monkeypatch.setenv("TILEWRIGHT_BUCKETS", "1")
    judge, before = Judge(), searches()
    kernel = triton.autotune(blocks(256, 512), ["n"], do_bench=judge)(double)
    lengths = random.Random(0).choices(range(1, 600), k=200)
    tilewright.install()
    try:
        for n in lengths:
            judge.double(kernel, n)
    finally:
        tilewright.uninstall()
    assert searches() - before == len({triton.next_power_of_2(n) for n in lengths})
    assert not warnings(caplog)


def test_a_keys_own_result_comes_before_its_buckets():
    smallest, largest = Judge(lambda block: block), Judge()
    smallest.double(smallest.tuned(double, blocks(32, 64)), 100)
    with tilewright.settings(buckets=True):
        kernel = largest.tuned(double, blocks(32, 64))
        assert largest.double(kernel, 90) == [32, 64] and winner(kernel) == 64
        assert largest.double(kernel, 100) == [] and winner(kernel) == 32
    with tilewright.settings(mode="serve"):  # which has buckets by default
        kernel, misses = largest.tuned(double, blocks(32, 64)), tilewright.stats().misses
        assert largest.double(kernel, 100) == [] and winner(kernel) == 32
        assert largest.double(kernel, 128) == [] and winner(kernel) == 64
        assert tilewright.stats().misses == misses


def test_a_buckets_result_does_not_pass_for_the_size_that_names_it():
    judge = Judge()
    with tilewright.settings(buckets=True):
        judge.double(judge.tuned(double, blocks(32, 64)), 100)
    assert judge.double(judge.tuned(double, blocks(32, 64)), 128) == [32, 64]


def test_a_shared_winner_must_pass_the_pruner_at_each_size():
    def dividing(configs, arguments, **_):
        return [c for c in configs if arguments["n"] % c.kwargs["BLOCK"] == 0]

    judge = Judge()
    kernel = judge.tuned(
        double, blocks(4, 8, 64), prune_configs_by={"early_config_prune": dividing}
    )
    with tilewright.settings(buckets=True):
        judge.double(kernel, 128)
        assert winner(kernel) == 64
        judge.double(kernel, 72)
        assert winner(kernel) == 8


@pytest.mark.parametrize(
    ("lengths", "hints"), [(range(65, 77), 1), ([1, 2, 4, 8, 16, 32, 64, 128, 256], 0)]
)
def test_one_hint_comes_if_buckets_would_have_spared_searches(lengths, hints, caplog):
    judge = Judge()
    kernel = judge.tuned(double, blocks(128, 256))
    for n in lengths:
        judge.double(kernel, n)
    said = warnings(caplog)
    assert len(said) == hints
    assert all("double" in text and "has n." in text and "BUCKETS=1" in text for text in said)
