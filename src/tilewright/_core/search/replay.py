"""A replay scores a ranking, and the search that follows it, on a sweep's times."""

import heapq
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright._core.search.model_guide import BUDGETS, ModelGuide
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import FINALS, SAMPLE_OVERHEAD_US, search
from tilewright._core.trial import Candidate, Status, Trial

CORES = 16
# How one sample scatters on a Hopper.
NOISE_US = 0.35
NOISE_SHARE = 0.005


class Score(NamedTuple):
    """A speed is the sweep's best time over the pick's."""

    first_pick_speed: float
    best_of_8_speed: float
    search_speed: float
    median_error: float  # of the predicted times, as a share of the measured
    compiled: int
    timed: int
    tuning_s: float


class ReplayBench:
    """It serves a sweep's trials, with a live bench's noise, on a simulated clock."""

    def __init__(self, trials: Mapping[Candidate, Trial], ranking: Sequence[Estimate]) -> None:
        self._trials, self._random = trials, random.Random(0)
        self._binaries = {estimate.candidate: estimate.binary for estimate in ranking}
        self.compiled: set[Hashable] = set()
        self.clock_s = 0.0

    def prepare(self, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        costs_s = {self._binaries[c]: self._trials[c].compile_s for c in candidates}
        cores_s = [0.0] * CORES
        for binary in costs_s.keys() - self.compiled:
            heapq.heapreplace(cores_s, cores_s[0] + costs_s[binary])
        self.compiled |= costs_s.keys()
        self.clock_s += max(cores_s)
        for candidate in candidates:
            trial = self._trials[candidate]
            yield Trial(candidate) if trial.samples_us else trial

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        times_us = [self._trials[candidate].time_us for candidate in candidates]
        self.clock_s += rounds * sum(t + SAMPLE_OVERHEAD_US for t in times_us) / 1e6
        return [[self._noisy(time_us) for _ in range(rounds)] for time_us in times_us]

    def check(self, candidate: Candidate) -> str | None:
        trial = self._trials[candidate]
        return None if trial.status is Status.OK else trial.reason

    def _noisy(self, time_us: float) -> float:
        return max(self._random.gauss(time_us, NOISE_US + NOISE_SHARE * time_us), time_us / 2)


def score(
    trials: Mapping[Candidate, Trial],
    ranking: Sequence[Estimate],
    searched: Sequence[Estimate],
    effort: str,
    uncertainty: float,
) -> Score:
    """`ranking` holds every candidate of the sweep, and `searched` those that `effort` offers."""
    ranked = [e for e in ranking if trials[e.candidate].status is Status.OK]
    measured_us = np.array([trials[e.candidate].time_us for e in ranked])
    predicted_us, best_us = np.array([e.time_us for e in ranked]), measured_us.min()
    bench = ReplayBench(trials, searched)
    tried: dict[Candidate, Trial] = {}
    winner = search(
        ModelGuide(searched, BUDGETS[effort], uncertainty=uncertainty), bench, FINALS[effort], tried
    )
    return Score(
        first_pick_speed=float(best_us / measured_us[0]),
        best_of_8_speed=float(best_us / measured_us[:8].min()),
        search_speed=float(best_us / trials[winner.candidate].time_us),
        median_error=float(np.median(abs(predicted_us / measured_us - 1))),
        compiled=len(bench.compiled),
        timed=len(tried),
        tuning_s=bench.clock_s,
    )
