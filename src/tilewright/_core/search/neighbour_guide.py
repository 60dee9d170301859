"""A `NeighbourGuide` has no model. It goes from nearby shapes' winners to neighbouring configs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright._core.search.search import working
from tilewright._core.trial import Candidate, Status, Trial

SEEDS = 6
FIRST_BATCH = 8
LATER_BATCH = 4
# In the logarithm of time: what a step along one knob is taken to cost, and what a failure does.
STEP_COST = 0.1
WORST = 0.5
# A config this far behind on every close shape is left out, even if there is no budget.
LONG_SHOT = 1.4
CLOSE_DOUBLINGS = 1.5


@dataclass(frozen=True)
class Precedent:
    """A precedent is a search of the same kernel for another key."""

    distance: float  # in doublings of the key's sizes
    winner: Candidate
    trials: Mapping[Candidate, Trial]
    is_disputed: bool = False


@dataclass(frozen=True)
class Limits:
    trials: int | None = None
    time_s: float | None = None


class NeighbourGuide:
    def __init__(
        self,
        order: Sequence[Candidate],
        precedents: Sequence[Precedent],
        limits: Limits,
        disputed: Callable[[], bool] = lambda: False,
    ) -> None:
        """`precedents` come nearest first. `disputed` says whether any two results differ."""
        self.order = order
        self._precedents, self._limits, self._disputed = precedents, limits, disputed
        self._positions = _positions(order)
        self._index = {candidate: index for index, candidate in enumerate(order)}
        self.deadline = time.perf_counter() + (limits.time_s or math.inf)

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        tried = [c for c in self.order if c in trials]
        have_one = bool(working(tried, trials))
        if have_one and time.perf_counter() > self.deadline:
            return []
        spent = sum(trials[c].status is not Status.SKIPPED for c in tried)
        room = (self._limits.trials or math.inf) - spent
        if self._limits.time_s is None and room >= len(self.order) - len(tried):
            return self._unless_hopeless(trials, have_one)
        if room <= 0 and have_one:
            return []
        scale = max((self._limits.trials or 0) // (FIRST_BATCH + 4 * LATER_BATCH), 1)
        count = int(min(scale * (LATER_BATCH if have_one else FIRST_BATCH), max(room, 1)))
        if have_one:
            return self._closing_in(tried, trials, count)
        return self.first_candidates(tried, count)

    def _unless_hopeless(
        self, trials: Mapping[Candidate, Trial], have_one: bool
    ) -> list[Candidate]:
        untried = [c for c in dict.fromkeys([*self._seeds(), *self.order]) if c not in trials]
        close = [p for p in self._precedents[:SEEDS] if p.distance <= CLOSE_DOUBLINGS]
        if promising := [c for c in untried if not _always_lost(c, close)]:
            return list(dict.fromkeys(promising + self._extremes(promising, trials)))
        if not untried or not have_one or self._disputed():
            return untried
        leader = min(working(self.order, trials), key=lambda c: trials[c].time_us)
        steps = self._steps([leader])[:, 0]
        return [c for c in untried if steps[self._index[c]] <= 1]

    def _extremes(
        self, batch: list[Candidate], trials: Mapping[Candidate, Trial]
    ) -> list[Candidate]:
        """Both ends of every knob are tried: a mishandled tail or grid shows between them."""
        chosen = [self._index[c] for c in self.order if c in trials or c in batch]
        extra = []
        for values in self._positions.T:
            for end in (values.min(), values.max()):
                if end not in values[chosen]:
                    chosen.append(int(np.flatnonzero(values == end)[0]))
                    extra.append(self.order[chosen[-1]])
        return extra

    def _seeds(self) -> list[Candidate]:
        winners = dict.fromkeys(p.winner for p in self._precedents if p.winner in self._index)
        return list(winners)[:SEEDS]

    def first_candidates(self, tried: list[Candidate], count: int) -> list[Candidate]:
        """Earlier winners come first, then central configs that lie apart from all before."""
        batch = [c for c in self._seeds() if c not in tried][:count]
        remoteness = np.abs(self._positions - self._positions.mean(axis=0)).sum(axis=1)
        while len(batch) < min(count, len(self.order) - len(tried)):
            gaps = self._steps(tried + batch).min(axis=1, initial=4)
            score = gaps - 0.1 * remoteness
            score[[self._index[c] for c in tried + batch]] = -math.inf
            batch.append(self.order[int(score.argmax())])
        return batch

    def _closing_in(
        self, tried: list[Candidate], trials: Mapping[Candidate, Trial], count: int
    ) -> list[Candidate]:
        """These configs lie next to a fast one, and their other neighbours are not slow."""
        known = [c for c in tried if trials[c].status is not Status.SKIPPED]
        times = np.array(
            [trials[c].time_us if trials[c].status is Status.OK else math.inf for c in known]
        )
        losses, steps = np.log(times / times.min()), self._steps(known)
        weights = np.maximum(steps, 0.5) ** -4
        surroundings = weights @ np.minimum(losses, WORST) / weights.sum(axis=1)
        score = (losses + STEP_COST * steps).min(axis=1) + 2 * surroundings
        ranked = (self.order[index] for index in np.argsort(score, kind="stable"))
        return [c for c in ranked if c not in trials][:count]

    def _steps(self, candidates: list[Candidate]) -> NDArray[np.float64]:
        """The result has a row for every config, and a column for each of these."""
        others = self._positions[[self._index[c] for c in candidates]]
        steps: NDArray[np.float64] = np.abs(self._positions[:, None] - others).sum(axis=2)
        return steps


def _always_lost(candidate: Candidate, precedents: list[Precedent]) -> bool:
    verdicts = [
        trial.time_us > LONG_SHOT * p.trials[p.winner].time_us
        if trial.samples_us
        else trial.status is Status.SKIPPED
        for p in precedents
        if (trial := p.trials.get(candidate))
    ]
    return bool(verdicts) and all(verdicts)


def _positions(candidates: Sequence[Candidate]) -> NDArray[np.float64]:
    """Each config gets a row, with the rank of each knob's value among that knob's values."""
    configs = [dict(candidate.params) for candidate in candidates]
    columns = []
    for name in sorted({name for config in configs for name in config}):
        values = [config.get(name) for config in configs]
        ordered = sorted(set(values), key=lambda v: (v, "") if isinstance(v, int) else (0, str(v)))
        ranks = {value: rank for rank, value in enumerate(ordered)}
        columns.append([ranks[value] for value in values])
    return np.array(columns, dtype=np.float64).reshape(-1, len(configs)).T
