"""Guides a search by the model's predictions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright._core.search import working
from tilewright._core.trial import Candidate, Trial

# A family whose best is predicted this close to the overall best gets a try.
PROMISING_FAMILY = 1.3
LIKELY_WINNER = 1.03


@dataclass(frozen=True)
class Budget:
    binaries: float
    candidates: float


BUDGETS = {
    "quick": Budget(binaries=4, candidates=6),
    "default": Budget(binaries=10, candidates=24),
    "exhaustive": Budget(float("inf"), float("inf")),
}


class Estimate(NamedTuple):
    candidate: Candidate
    time_us: float
    binary: Hashable  # equal for candidates that differ only in run-time arguments


class ModelGuide:
    def __init__(self, ranking: Sequence[Estimate], budget: Budget) -> None:
        self._ranking, self._budget = ranking, budget
        self.order = [estimate.candidate for estimate in ranking]

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        batch = [c for c in shortlist(self._ranking, self._budget) if c not in trials]
        if batch or working(self.order, trials):
            return batch
        return shortlist([e for e in self._ranking if e.candidate not in trials], self._budget)


def shortlist(ranking: Sequence[Estimate], budget: Budget) -> list[Candidate]:
    """The candidates worth trying, best first. The model errs most between families."""
    ours = [estimate for estimate in ranking if estimate.candidate.backend == "triton"]
    leaders: dict[str, Estimate] = {}
    for estimate in ours:
        if estimate.time_us <= PROMISING_FAMILY * ours[0].time_us:
            leaders.setdefault(estimate.candidate.family, estimate)
    binaries: set[Hashable] = set()
    chosen: set[Candidate] = set()
    for estimate in [*leaders.values(), *ours]:
        affordable = estimate.binary in binaries or len(binaries) < budget.binaries
        if affordable and len(chosen) < budget.candidates:
            binaries.add(estimate.binary)
            chosen.add(estimate.candidate)
    return [
        estimate.candidate
        for estimate in ranking
        if estimate.candidate in chosen or estimate.candidate.backend != "triton"
    ]


def without_long_shots(
    ranking: list[Estimate], budget: Budget, is_compiled: Callable[[Candidate], bool]
) -> list[Estimate]:
    """Narrows the ranking to what is compiled, if that covers every likely winner.

    One compilation makes a search ten times longer; a long shot does not earn that.
    """
    ours = [estimate for estimate in ranking if estimate.candidate.backend == "triton"]
    if not ours or budget is BUDGETS["exhaustive"]:
        return ranking
    ready = set(filter(is_compiled, chosen := shortlist(ranking, budget)))
    missing = set(chosen) - ready
    likely = [e.candidate for e in ours if e.time_us <= LIKELY_WINNER * ours[0].time_us]
    if not missing or missing.intersection(likely):
        return ranking
    return [estimate for estimate in ranking if estimate.candidate in ready]
