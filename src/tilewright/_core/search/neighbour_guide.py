"""Guides a search that has no model: from nearby keys' winners to their neighbours."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright._core.search.search import Handicaps, working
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
class PastSearch:
    """A search of the same kernel for another key."""

    distance: float  # in doublings of the key's sizes
    winner: Candidate
    trials: Mapping[Candidate, Trial]
    is_disputed: bool = False


@dataclass(frozen=True)
class Limits:
    trials: int | None = None
    time_s: float | None = None


class Lattice:
    """Places configs on a grid, where a step changes one knob to its next value."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self.candidates = list(candidates)
        self.index = {candidate: index for index, candidate in enumerate(candidates)}
        configs = [dict(candidate.params) for candidate in candidates]
        columns = []
        for name in sorted({name for config in configs for name in config}):
            values = [config.get(name) for config in configs]
            ranks = {value: rank for rank, value in enumerate(sorted(set(values), key=_in_order))}
            columns.append([ranks[value] for value in values])
        self.positions = np.array(columns, dtype=np.float64).reshape(-1, len(configs)).T

    def steps(self, candidates: Sequence[Candidate]) -> NDArray[np.float64]:
        """Count the steps from every config, a row each, to each of these."""
        others = self.positions[[self.index[c] for c in candidates]]
        steps: NDArray[np.float64] = np.abs(self.positions[:, None] - others).sum(axis=2)
        return steps

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        is_near = self.steps([candidate])[:, 0] <= 1
        return [c for c in self.candidates if is_near[self.index[c]] and c != candidate]


class NeighbourGuide:
    """Starts from the seeds, and takes in the leader's neighbours as the search goes on."""

    def __init__(
        self,
        seeds: Sequence[Candidate],
        past_searches: Sequence[PastSearch],
        limits: Limits,
        neighbours: Callable[[Candidate], Iterable[Candidate]] = lambda _: (),
        results_differ: Callable[[], bool] = lambda: False,
    ) -> None:
        """`past_searches` come nearest first."""
        self.handicaps: Handicaps = {}
        self._lattice = Lattice(seeds)
        self._past_searches, self._limits = past_searches, limits
        self._neighbours, self._results_differ = neighbours, results_differ
        self._deadline = time.perf_counter() + (limits.time_s or math.inf)

    @property
    def order(self) -> list[Candidate]:
        return self._lattice.candidates

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        near_leader = self._grow(trials)
        tried = [c for c in self.order if c in trials]
        has_leader = bool(working(tried, trials))
        if has_leader and time.perf_counter() > self._deadline:
            return []
        spent = sum(trials[c].status is not Status.SKIPPED for c in tried)
        room = (self._limits.trials or math.inf) - spent
        if self._limits.time_s is None and room >= len(self.order) - len(tried):
            return self._unless_hopeless(trials, near_leader if has_leader else self.order)
        if room <= 0 and has_leader:
            return []
        scale = max((self._limits.trials or 0) // (FIRST_BATCH + 4 * LATER_BATCH), 1)
        count = int(min(scale * (LATER_BATCH if has_leader else FIRST_BATCH), max(room, 1)))
        if has_leader:
            return self._closing_in(tried, trials, count)
        return self.spread(tried, count)

    def spread(self, tried: list[Candidate], count: int) -> list[Candidate]:
        """Pick earlier winners, and then central configs that lie apart from all before."""
        positions = self._lattice.positions
        batch = [c for c in self._past_winners() if c not in tried][:count]
        remoteness = np.abs(positions - positions.mean(axis=0)).sum(axis=1)
        while len(batch) < min(count, len(self.order) - len(tried)):
            gaps = self._lattice.steps(tried + batch).min(axis=1, initial=4)
            score = gaps - 0.1 * remoteness
            score[[self._lattice.index[c] for c in tried + batch]] = -math.inf
            batch.append(self.order[int(score.argmax())])
        return batch

    def _grow(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        """Add the leader's neighbours to the order, and return them."""
        while timed := working(self.order, trials):
            neighbours = list(self._neighbours(min(timed, key=lambda c: trials[c].time_us)))
            new = [c for c in neighbours if c not in self._lattice.index]
            if not new:
                return neighbours
            self._lattice = Lattice(self.order + new)  # one may be timed already, and lead
        return []

    def _unless_hopeless(
        self, trials: Mapping[Candidate, Trial], wanted_anyway: Sequence[Candidate]
    ) -> list[Candidate]:
        """Propose every config, but for those that have lost badly on all the close keys."""
        untried = [c for c in dict.fromkeys(self._past_winners() + self.order) if c not in trials]
        close = [p for p in self._past_searches[:SEEDS] if p.distance <= CLOSE_DOUBLINGS]
        promising = [c for c in untried if not _always_lost(c, close)]
        if promising:
            return list(dict.fromkeys(promising + self._extremes(promising, trials)))
        if untried and self._results_differ():  # then every vote counts
            return untried
        return [c for c in untried if c in wanted_anyway]

    def _extremes(
        self, batch: list[Candidate], trials: Mapping[Candidate, Trial]
    ) -> list[Candidate]:
        """Add both ends of every knob, as a mishandled tail or grid shows between them."""
        chosen = [self._lattice.index[c] for c in self.order if c in trials or c in batch]
        extra = []
        for values in self._lattice.positions.T:
            for end in (values.min(), values.max()):
                if end not in values[chosen]:
                    chosen.append(int(np.flatnonzero(values == end)[0]))
                    extra.append(self.order[chosen[-1]])
        return extra

    def _past_winners(self) -> list[Candidate]:
        winners = dict.fromkeys(past.winner for past in self._past_searches)
        return [winner for winner in winners if winner in self._lattice.index][:SEEDS]

    def _closing_in(
        self, tried: list[Candidate], trials: Mapping[Candidate, Trial], count: int
    ) -> list[Candidate]:
        """Pick configs that lie next to a fast one, and whose other neighbours are not slow."""
        known = [c for c in tried if trials[c].status is not Status.SKIPPED]
        times = np.array(
            [trials[c].time_us if trials[c].status is Status.OK else math.inf for c in known]
        )
        losses, steps = np.log(times / times.min()), self._lattice.steps(known)
        weights = np.maximum(steps, 0.5) ** -4
        surroundings = weights @ np.minimum(losses, WORST) / weights.sum(axis=1)
        score = (losses + STEP_COST * steps).min(axis=1) + 2 * surroundings
        ranked = (self.order[index] for index in np.argsort(score, kind="stable"))
        return [c for c in ranked if c not in trials][:count]


def _always_lost(candidate: Candidate, past_searches: list[PastSearch]) -> bool:
    losses = []
    for past in past_searches:
        trial = past.trials.get(candidate)
        if trial and trial.samples_us:
            losses.append(trial.time_us > LONG_SHOT * past.trials[past.winner].time_us)
        elif trial:
            losses.append(trial.status is Status.SKIPPED)
    return bool(losses) and all(losses)


def _in_order(value: object) -> tuple[int, str]:
    return (value, "") if isinstance(value, int) else (0, str(value))
