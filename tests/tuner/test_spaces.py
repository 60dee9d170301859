"""A stored winner is checked against the rules, not the offer. A space may make candidates."""

from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, WHERE, assert_right, dense_problem, exact, operands
from user_kernels import Judge, blocks, double, ramp, winner, zeros

import tilewright
from tilewright import ops
from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import current_state
from tilewright._autotune.space import ConfigSpace, candidate_of
from tilewright._core.device import DEVICES
from tilewright._core.model import price
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Candidate, Trial
from tilewright._tuner import policy
from tilewright._tuner.buckets import choose
from tilewright._tuner.keys import store_key
from tilewright.ops._gemm import task as tiled
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import COOPERATIVE, POINTER, STREAM_K
from tilewright.ops._matmul.task import MatmulTask

H100 = DEVICES["h100"]
SCOPE = Scope(("triton",), "default")
UNUSUAL = Config(POINTER, 16, 32, 16, 1, 2, group_m=3)


def store_winner(store, task, candidate):
    trial = Trial(candidate, samples_us=(5.0,))
    catalogue.merge(store, [Entry(store_key(task), {candidate: trial}, {SCOPE: candidate})])


def test_a_winner_that_is_no_longer_offered_hits_and_no_space_is_priced(store, monkeypatch):
    task = MatmulTask(dense_problem(32, 48, 64, "fp16"), DEVICE)
    assert UNUSUAL not in task.space("exhaustive").members
    store_winner(store, task, UNUSUAL.candidate())
    priced = []

    def counting(work, *others):
        priced.append(work.items.size)
        return price.Price(work, *others)

    monkeypatch.setattr(tiled, "Price", counting)
    with tilewright.settings(mode="frozen", backends="triton"):
        a, b = operands(32, 48, 64)
        assert_right(ops.mm(a, b), exact(a, b))
        assert not priced
        with tilewright.settings(buckets=True):
            assert_right(ops.mm(a[:20], b), exact(a[:20], b))
        assert max(priced) <= 2  # the winner's own schedules
        assert tilewright.explain(ops.mm, a, b).choice.params == dict(UNUSUAL.candidate().params)


@pytest.mark.parametrize(
    "candidate",
    [
        UNUSUAL._replace(block_m=512, block_n=512, block_k=256, stages=4).candidate(),
        UNUSUAL._replace(split=2).candidate(),
        UNUSUAL._replace(block_k=0).candidate(),
        UNUSUAL._replace(block_m="16").candidate(),
        replace(UNUSUAL.candidate(), family="unheard_of"),
        replace(UNUSUAL.candidate(), params=UNUSUAL.candidate().params[1:-1]),
        replace(UNUSUAL.candidate(), params=(("novel", 1), *UNUSUAL.candidate().params)),
        Candidate("torch", "cublas"),  # which the backends leave out
    ],
    ids=str,
)
def test_a_winner_that_breaks_a_rule_is_no_hit(candidate, store):
    store_winner(store, task := MatmulTask(dense_problem(32, 48, 64, "fp16"), DEVICE), candidate)
    refusal = pytest.raises(tilewright.NotTunedError, match="no longer valid")
    with tilewright.settings(mode="frozen", backends="triton"), refusal:
        choose(task, WHERE)


def test_the_rules_know_the_card_and_a_schedule_that_would_hang():
    problem = dense_problem(1024, 1024, 8192)  # which has 64 such tiles
    whole = Config(COOPERATIVE, 128, 128, 64, 8, 4)
    assert MatmulTask(problem, H100).admits(whole.candidate())
    assert not MatmulTask(problem, DEVICES["a100"]).admits(whole.candidate())
    sliced = (whole._replace(family=STREAM_K, split=split).candidate() for split in (2, 3))
    assert [*map(MatmulTask(problem, H100).admits, sliced)] == [True, False]


def test_the_energy_handicap_is_only_for_the_architecture_that_it_was_fitted_on():
    def handicaps(card):
        ranking = MatmulTask(dense_problem(8192, 8192, 8192), DEVICES[card]).kernels("default")
        return {estimate.handicap for estimate in ranking}

    assert max(handicaps("h100")) > 1.01
    assert all(handicaps(card) <= {1} for card in DEVICES if DEVICES[card].capability != 90)


def test_an_authors_list_may_shrink_but_not_grow_or_lose_its_winner():
    judge = Judge()
    judge.double(judge.tuned(double, blocks(16, 32, 64)))
    with tilewright.settings(mode="frozen"):
        judge.double(kernel := judge.tuned(double, blocks(16, 64)))
        assert winner(kernel) == 64
        for sizes in ((16, 32), (16, 64, 128)):
            with pytest.raises(tilewright.NotTunedError, match="other configs"):
                judge.double(judge.tuned(double, blocks(*sizes)))


class Doubling(ConfigSpace):
    """Goes beyond the author's list, to any BLOCK that is a power of two."""

    def neighbours(self, candidate):
        params = dict(candidate.params)
        sizes = (params["BLOCK"] // 2, params["BLOCK"] * 2)
        return [candidate_of(params | {"BLOCK": size}) for size in sizes]

    def admits(self, candidate):
        return dict(candidate.params)["BLOCK"].bit_count() == 1


def test_the_search_and_the_store_take_a_space_that_makes_candidates():
    judge = Judge(lambda block: 1 + abs(block - 128))
    kernel, x, out = judge.tuned(double, blocks(8, 16)), ramp(100), zeros(100)

    def resolved():
        call = Call(kernel, (x, out, 100), {"grid": judge.grid(100), "warmup": False})
        tunable = current_state(kernel).tunable(call)
        tunable.space = Doubling(kernel.configs, kernel.configs, tunable.options)
        choice = policy.resolve(tunable)
        return choice.source, tunable.space.config(choice.candidate).kwargs

    assert resolved() == ("measured", {"BLOCK": 128})
    assert sorted(judge.judged) == [8, 16, 32, 64, 128, 256] and not out.any()
    with tilewright.settings(mode="frozen"):
        assert resolved() == ("stored", {"BLOCK": 128})
    assert torch.equal(x, ramp(100))
