"""A `ModelGuide` follows the model's predictions, and corrects them by what has been measured."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import islice

import numpy as np

from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import scores, working
from tilewright._core.search.uncertainty import Draws, UncertainTimes, best_picks, expected_gain
from tilewright._core.trial import Candidate, Status, Trial

CONSIDERED = 160  # of the ranking's first
# Expected gains, as shares of the best time. Waiting for the compiler takes a thousand times as
# long as timing a kernel, while one more compilation beside others is nearly free.
WORTH_TRYING = 0.00003
WORTH_WAITING = 0.006
WORTH_WAITING_AGAIN = 0.015
# One launch of every candidate may take this long. Much more of it slows the card's clock too.
SCREENING_US, FEWEST_CANDIDATES = 12_000, 14


@dataclass(frozen=True)
class Budget:
    first_binaries: int  # compiled together, before anything is timed
    later_binaries: int  # if the times show that the model has overlooked something
    candidates: int

    def widened(self, uncertainty: float) -> "Budget":
        """A model that is trusted less has more of its ranking tried."""
        return Budget(*(round(uncertainty * count) for count in astuple(self)))

    def for_kernel_of(self, time_us: float) -> "Budget":
        affordable = max(int(SCREENING_US / max(time_us, 1)), FEWEST_CANDIDATES)
        return replace(self, candidates=min(self.candidates, affordable))


BUDGETS = {"quick": Budget(4, 0, 8), "default": Budget(11, 1, 40), "exhaustive": None}


class ModelGuide:
    def __init__(
        self,
        ranking: Sequence[Estimate],
        budget: Budget | None,
        is_compiled: Callable[[Candidate], bool] = lambda _: False,
        uncertainty: float = 1.0,
    ) -> None:
        """With no budget, it proposes everything. `uncertainty` is as for UncertainTimes."""
        self.order = [estimate.candidate for estimate in ranking]
        self.handicaps = {e.candidate: e.handicap for e in ranking if e.handicap != 1}
        if budget and ranking:
            budget = budget.for_kernel_of(ranking[0].time_us)
        self._ranking, self._budget = ranking, budget and budget.widened(uncertainty)
        self._is_compiled, self._uncertainty = is_compiled, uncertainty
        self.first_candidates = self._start({})

    def start_with(self, candidates: Iterable[Candidate]) -> None:
        """Add candidates to the first batch, if the ranking has them."""
        wanted = (c for c in candidates if c in self.order and c not in self.first_candidates)
        self.first_candidates += list(wanted)

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        if untried := [c for c in self.first_candidates if c not in trials]:
            return untried
        timed_us = scores(working(self.order, trials), trials, self.handicaps)
        if not timed_us:  # all have failed, so the budget starts again
            return self._start(trials)
        return self._field.follow_up(trials, timed_us) if self._field else []

    def _start(self, failed: Mapping[Candidate, Trial]) -> list[Candidate]:
        left = [estimate for estimate in self._ranking if estimate.candidate not in failed]
        ours = list(islice((e for e in left if e.candidate.backend == "triton"), CONSIDERED))
        self._field = None
        if self._budget is None or not ours:
            return [estimate.candidate for estimate in left]
        self._field = _Field(ours, self._budget, self._is_compiled, self._uncertainty)
        chosen = self._field.first_candidates()
        return [c for c, *_ in left if c in chosen or c.backend != "triton"]


class _Field:
    """The field is the candidates of ours that stand a chance, and the binaries that they run."""

    def __init__(
        self,
        estimates: list[Estimate],
        budget: Budget,
        is_compiled: Callable[[Candidate], bool],
        uncertainty: float,
    ) -> None:
        self._candidates, self._budget = [e.candidate for e in estimates], budget
        self._times = UncertainTimes(estimates, uncertainty)
        self._rows: dict[Hashable, list[int]] = {}  # by binary
        for row, estimate in enumerate(estimates):
            self._rows.setdefault(estimate.binary, []).append(row)
        self._ready = [
            b for b, rows in self._rows.items() if is_compiled(self._candidates[rows[0]])
        ]
        self._later_binaries = budget.later_binaries

    def first_candidates(self) -> list[Candidate]:
        """It wants the same binaries whatever is compiled, so that starting early adds none."""
        draws, binaries = self._times.draw({}), list(self._rows)
        bests = self._best_of_each(binaries, draws)
        picks = [0, *best_picks(bests, bests[0], self._budget.first_binaries - 1, WORTH_TRYING)]
        have = self._best_of_each(self._ready, draws).min(axis=0, initial=np.inf)
        if expected_gain(bests[picks].min(axis=0), have) >= WORTH_WAITING:
            self._ready += [binaries[i] for i in picks if binaries[i] not in self._ready]
        first = min(self._rows[binary][0] for binary in self._ready)
        others = self._worth_timing(draws, draws[first], self._budget.candidates // 2 - 1)
        return [self._candidates[first], *others]

    def follow_up(
        self, trials: Mapping[Candidate, Trial], timed_us: Mapping[Candidate, float]
    ) -> list[Candidate]:
        """The result is empty once no untried candidate is likely to win."""
        tried = {row: c for row, c in enumerate(self._candidates) if c in trials}
        measured_us = {row: timed_us[c] for row, c in tried.items() if c in timed_us}
        room = self._budget.candidates - len(tried)
        if not measured_us or room <= 0:
            return []
        draws = self._times.draw(measured_us)
        others_us = (t for c, t in timed_us.items() if c not in tried.values())
        best = np.minimum(
            draws[list(measured_us)].min(axis=0), np.log(min(others_us, default=np.inf))
        )
        draws[list(tried)] = np.inf
        for rows in self._rows.values():
            if any(trials[tried[row]].status is not Status.OK for row in rows if row in tried):
                draws[rows] = np.inf
        if batch := self._worth_timing(draws, best, min(room, self._budget.candidates // 4)):
            return batch
        missing = [binary for binary in self._rows if binary not in self._ready]
        bests = self._best_of_each(missing, draws)
        picks = best_picks(bests, best, self._later_binaries, WORTH_TRYING)
        if expected_gain(bests[picks].min(axis=0, initial=np.inf), best) < WORTH_WAITING_AGAIN:
            return []
        self._later_binaries -= len(picks)
        self._ready += [missing[i] for i in picks]
        return self._worth_timing(draws, best, room)

    def _worth_timing(self, draws: Draws, best: Draws, count: int) -> list[Candidate]:
        rows = sorted(row for binary in self._ready for row in self._rows[binary])
        return [
            self._candidates[rows[i]] for i in best_picks(draws[rows], best, count, WORTH_TRYING)
        ]

    def _best_of_each(self, binaries: Iterable[Hashable], draws: Draws) -> Draws:
        bests = [draws[self._rows[binary]].min(axis=0) for binary in binaries]
        return np.array(bests).reshape(-1, draws.shape[1])
