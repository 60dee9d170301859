"""The search, over a bench that replays scripted outcomes."""

import random
from collections import Counter

import pytest

from tilewright import NoKernelError
from tilewright._core.search.model_guide import BUDGETS, ModelGuide
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import FINALS, search
from tilewright._core.trial import Candidate, Status, Trial, typical

DEFAULT = BUDGETS["default"]


def kernel(number, family="pointer"):
    return Candidate("triton", family, (("number", number),))


def ranked(times_us, per_binary=1):
    return [
        Estimate(kernel(n), t, n // per_binary, n // per_binary) for n, t in enumerate(times_us)
    ]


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
        ranking = ranking or ranked([100 + n / 10 for n in range(len(self.times_us))])
        trials = dict(known)
        guide = ModelGuide(ranking, DEFAULT)
        return search(guide, self, FINALS["default"], trials, guide.handicaps), trials


def test_the_fastest_wins_through_noise_and_the_hopeless_run_once():
    bench = ScriptedBench([103, 100, 104, 300], noise=0.02)
    winner, trials = bench.search()
    assert winner.candidate == kernel(1) and len(trials) == 4
    assert bench.launches[3] == 1 and bench.launches[1] > 20


@pytest.mark.parametrize(("handicap", "winner"), [(1.005, 0), (1.02, 1)])
def test_a_handicap_counts_in_the_race_but_not_in_the_stored_times(handicap, winner):
    first, second = ranked([100, 101])
    found, trials = ScriptedBench([100, 101]).search(
        (), [first._replace(handicap=handicap), second]
    )
    assert found.candidate == kernel(winner) and trials[kernel(0)].time_us == 100


def test_one_lucky_sample_does_not_win():
    assert ScriptedBench([102, 100], lucky={0}).search()[0].candidate == kernel(1)


def test_a_short_kernel_whose_first_samples_are_all_slow_still_gets_its_race():
    class ClusteredBench(ScriptedBench):
        def _launch(self, number):
            is_unlucky = number == 1 and self.launches[number] < 8
            return super()._launch(number) + 0.7 * is_unlucky

    assert ClusteredBench([5.6, 5.4]).search()[0].candidate == kernel(1)


def test_the_last_round_is_head_to_head():
    class CrowdedBench(ScriptedBench):
        def sample(self, candidates, rounds):
            self.times_us[0] = 105 if len(candidates) > 3 else 97
            return super().sample(candidates, rounds)

    cublas = Candidate("torch", "cublas", (("number", 4),))
    ranking = [Estimate(c, 100.0, c, c) for c in (*map(kernel, range(4)), cublas)]
    winner, _ = CrowdedBench([105, 105.5, 105.6, 105.7, 100]).search(ranking=ranking)
    assert winner.candidate == kernel(0)


def test_a_tie_goes_to_the_one_ranked_first():
    assert ScriptedBench([100.1, 100]).search()[0].candidate == kernel(0)


def test_wrong_and_broken_candidates_are_recorded_and_passed_over():
    winner, trials = ScriptedBench([5, 10, 100, 200], broken={0}, wrong={1}).search()
    assert winner.candidate == kernel(2)
    assert trials[kernel(0)].status is Status.COMPILE_ERROR
    assert (trials[kernel(1)].status, trials[kernel(1)].reason) == (Status.WRONG, "off by one")


def test_the_search_goes_past_an_opening_that_fails_whole():
    assert ScriptedBench([10] * 200, broken=range(199)).search()[0].candidate == kernel(199)


def test_when_all_fail_one_error_lists_the_causes():
    with pytest.raises(NoKernelError, match=r"(?s)no such instruction.*off by one"):
        ScriptedBench([1, 2], broken={0}, wrong={1}).search()


def test_adding_one_candidate_times_one_candidate():
    _, known = ScriptedBench([100, 150, 200]).search()
    bench = ScriptedBench([100, 150, 200, 50])
    assert bench.search(known)[0].candidate == kernel(3)
    assert set(bench.launches) == {3}


def test_the_opening_bounds_compiles_and_keeps_other_families_and_pytorch():
    ranking = ranked([100 + n / 10 for n in range(20)], per_binary=2)
    rival, cublas = kernel(20, "tma"), Candidate("torch", "cublas")
    ranking += [Estimate(rival, 102, "tma", "tma"), Estimate(cublas, 900)]
    first_candidates = ModelGuide(ranking, BUDGETS["quick"]).first_candidates
    assert first_candidates[0] == kernel(0) and {rival, cublas} <= set(first_candidates)
    assert len({e.binary for e in ranking[:-1] if e.candidate in first_candidates}) == 4
    assert len(ModelGuide(ranking, BUDGETS["exhaustive"]).first_candidates) == len(ranking)


def test_only_a_likely_winner_is_worth_a_new_compilation():
    ranking = ranked([100, 101, 112, 113])

    def opening_without(number):
        return ModelGuide(ranking, DEFAULT, lambda c: c != kernel(number)).first_candidates

    assert kernel(1) in opening_without(1)
    assert kernel(2) not in opening_without(2)


def test_it_stops_once_nothing_untried_is_likely_to_win():
    times_us = [100, 101] + [140 + n for n in range(50)]
    winner, trials = ScriptedBench(times_us).search(ranking=ranked(times_us))
    assert winner.candidate == kernel(0) and set(trials) == {kernel(0), kernel(1)}


def test_measurements_correct_the_model():
    """A long shot is tried only once the model has been seen to be far off."""
    ranking = ranked([100, 101, 102]) + [Estimate(kernel(n, "tma"), 170, n, "tma") for n in (3, 4)]
    _, as_predicted = ScriptedBench([100, 101, 102, 60, 60]).search(ranking=ranking)
    assert {candidate.family for candidate in as_predicted} == {"pointer"}
    surprised, _ = ScriptedBench([100, 400, 900, 60, 60]).search(ranking=ranking)
    assert surprised.time_us == 60


@pytest.mark.parametrize("seed", range(10))
def test_however_wrong_the_model_is_the_budget_holds(seed):
    rng = random.Random(seed)
    ranking = ranked(sorted(rng.uniform(100, 110) for _ in range(300)), per_binary=5)
    _, trials = ScriptedBench([rng.uniform(50, 400) for _ in ranking]).search(ranking=ranking)
    assert len({e.binary for e in ranking if e.candidate in trials}) <= 12 and len(trials) <= 40


def test_typical_ignores_outliers():
    assert typical([1, 10, 11, 500]) == 10.5
    assert typical([10, 500]) == 10
