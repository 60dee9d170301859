"""The search, over a bench that replays scripted outcomes."""

import random
from collections import Counter

import pytest

from tilewright import NoKernelError
from tilewright._core.model_guide import (
    BUDGETS,
    Estimate,
    ModelGuide,
    shortlist,
    without_long_shots,
)
from tilewright._core.search import FINALS, search
from tilewright._core.trial import Candidate, Status, Trial, typical

DEFAULT = BUDGETS["default"]


def kernel(number, family="pointer"):
    return Candidate("triton", family, (("number", number),))


class ScriptedBench:
    def __init__(self, times_us, broken=(), wrong=(), lucky=(), noise=0.0):
        self.times_us, self.broken, self.wrong, self.lucky = times_us, broken, wrong, lucky
        self.noise, self.random, self.launches = noise, random.Random(0), Counter()

    def prepare(self, candidates):
        for candidate in candidates:
            if candidate.params[0][1] in self.broken:
                yield Trial(candidate, Status.COMPILE_ERROR, "no such instruction")
            else:
                yield Trial(candidate)

    def sample(self, candidates, rounds):
        return [[self._launch(c.params[0][1]) for _ in range(rounds)] for c in candidates]

    def check(self, candidate):
        return "off by one" if candidate.params[0][1] in self.wrong else None

    def _launch(self, number):
        self.launches[number] += 1
        luck = 0.85 if number in self.lucky and self.launches[number] == 1 else 1
        return self.times_us[number] * luck * self.random.gauss(1, self.noise)

    def search(self, known=(), ranking=None):
        ranking = ranking or [Estimate(kernel(n), 1.0 + n, n) for n in range(len(self.times_us))]
        trials = dict(known)
        return search(ModelGuide(ranking, DEFAULT), self, FINALS["default"], trials), trials


def test_the_fastest_wins_through_noise_and_the_hopeless_run_once():
    bench = ScriptedBench([103, 100, 104, 300], noise=0.02)
    winner, trials = bench.search()
    assert winner.candidate == kernel(1) and len(trials) == 4
    assert bench.launches[3] == 1 and bench.launches[1] > 20


def test_one_lucky_sample_does_not_win():
    assert ScriptedBench([102, 100], lucky={0}).search()[0].candidate == kernel(1)


def test_the_last_round_is_head_to_head():
    class CrowdedBench(ScriptedBench):
        def sample(self, candidates, rounds):
            self.times_us[0] = 105 if len(candidates) > 3 else 97
            return super().sample(candidates, rounds)

    cublas = Candidate("torch", "cublas", (("number", 4),))
    ranking = [Estimate(c, 1.0, c) for c in (*map(kernel, range(4)), cublas)]
    winner, _ = CrowdedBench([105, 105.5, 105.6, 105.7, 100]).search(ranking=ranking)
    assert winner.candidate == kernel(0)


def test_a_tie_goes_to_the_one_ranked_first():
    assert ScriptedBench([100.1, 100]).search()[0].candidate == kernel(0)


def test_wrong_and_broken_candidates_are_recorded_and_passed_over():
    winner, trials = ScriptedBench([5, 10, 100, 200], broken={0}, wrong={1}).search()
    assert winner.candidate == kernel(2)
    assert trials[kernel(0)].status is Status.COMPILE_ERROR
    assert (trials[kernel(1)].status, trials[kernel(1)].reason) == (Status.WRONG, "off by one")


def test_the_search_goes_past_a_shortlist_that_fails_whole():
    assert ScriptedBench([10] * 40, broken=range(39)).search()[0].candidate == kernel(39)


def test_when_all_fail_one_error_lists_the_causes():
    with pytest.raises(NoKernelError, match=r"(?s)no such instruction.*off by one"):
        ScriptedBench([1, 2], broken={0}, wrong={1}).search()


def test_adding_one_candidate_times_one_candidate():
    _, known = ScriptedBench([100, 150, 200]).search()
    bench = ScriptedBench([100, 150, 200, 50])
    assert bench.search(known)[0].candidate == kernel(3)
    assert set(bench.launches) == {3}


def test_a_shortlist_bounds_compiles_and_keeps_other_families_and_pytorch():
    ranking = [Estimate(kernel(n), 100 + n / 10, n // 2) for n in range(100)]
    rival, cublas = kernel(100, "tma"), Candidate("torch", "cublas")
    ranking += [Estimate(rival, 120, "tma"), Estimate(cublas, 900, None)]
    chosen = shortlist(ranking, BUDGETS["quick"])
    assert chosen == [*map(kernel, range(5)), rival, cublas]
    assert len(shortlist(ranking, BUDGETS["exhaustive"])) == len(ranking)


def test_only_a_likely_winner_is_worth_a_new_compilation():
    ranking = [Estimate(kernel(n), time_us, n) for n, time_us in enumerate([100, 101, 110, 111])]
    assert without_long_shots(ranking, DEFAULT, lambda c: c != kernel(1)) == ranking
    assert without_long_shots(ranking, DEFAULT, lambda c: c != kernel(2)) == [
        *ranking[:2],
        ranking[3],
    ]
    assert without_long_shots(ranking, BUDGETS["exhaustive"], lambda c: c != kernel(2)) == ranking


def test_typical_ignores_outliers():
    assert typical([1, 10, 11, 500]) == 10.5
    assert typical([10, 500]) == 10
