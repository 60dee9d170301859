"""The search: shortlist by prediction, screen, race the finalists, check the winner."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from tilewright._core.errors import NoKernelError
from tilewright._core.trial import Candidate, Status, Trial

# One sample can be 10% off, so only a clear loser is dropped on it.
HOPELESS = 1.25
CONTENDER = 1.06
# Finalists this close are tied, and the one predicted fastest wins: picks repeat from run to run.
TIE = 1.002
# A family whose best is predicted this close to the overall best gets a try.
PROMISING_FAMILY = 1.3
LIKELY_WINNER = 1.03
# What a sample costs beyond the kernel: flushing L2 and recording events.
SAMPLE_OVERHEAD_US = 60
MIN_ROUNDS = 4


@dataclass(frozen=True)
class Budget:
    binaries: float
    candidates: float
    finalists: int
    final_us: float


BUDGETS = {
    "quick": Budget(binaries=4, candidates=6, finalists=3, final_us=5_000),
    "default": Budget(binaries=10, candidates=24, finalists=5, final_us=18_000),
    "exhaustive": Budget(float("inf"), float("inf"), finalists=12, final_us=200_000),
}


class Estimate(NamedTuple):
    candidate: Candidate
    time_us: float
    binary: Hashable  # equal for candidates that differ only in run-time arguments


class Bench(Protocol):
    """Owns the clock and the hardware, so that the search needs neither."""

    def prepare(self, candidates: Sequence[Candidate]) -> Iterable[Trial]:
        """Readies each candidate to run. Yields trials without samples, in any order."""

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        """Times prepared candidates, interleaved: `rounds` samples of each, in microseconds."""

    def check(self, candidate: Candidate) -> str | None:
        """Says what is wrong with a prepared candidate's result, if anything."""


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


def search(
    ranking: Sequence[Estimate], bench: Bench, budget: Budget, known: Mapping[Candidate, Trial]
) -> tuple[Trial, dict[Candidate, Trial]]:
    """Returns the winner and every trial. Candidates timed in `known` are not screened again."""
    # Failures may have been the machine's (a full disk, no memory), so those are tried anew.
    trials = {c: trial for c, trial in known.items() if trial.status is Status.OK}
    untried = list(ranking)
    while batch := shortlist(untried, budget):
        _screen([c for c in batch if c not in trials], bench, trials)
        while finalists := _finalists(batch, trials, budget):
            if winner := _race(finalists, bench, budget, trials):
                return winner, trials
        untried = [estimate for estimate in untried if estimate.candidate not in batch]
    raise all_failed(trials[estimate.candidate] for estimate in ranking)


def all_failed(trials: Iterable[Trial]) -> NoKernelError:
    causes = {(trial.status.value, trial.reason): trial.candidate for trial in trials}
    lines = [f"\n  {c}: {status}: {reason}" for (status, reason), c in list(causes.items())[:8]]
    return NoKernelError("every candidate failed:" + "".join(lines))


def _screen(candidates: list[Candidate], bench: Bench, trials: dict[Candidate, Trial]) -> None:
    running = _prepare(candidates, bench, trials)
    for rounds in (1, 3):
        _sample(running, rounds, bench, trials)
        running = _within(HOPELESS, running, trials)


def _finalists(
    batch: list[Candidate], trials: dict[Candidate, Trial], budget: Budget
) -> list[Candidate]:
    close = _within(CONTENDER, [c for c in batch if trials[c].status is Status.OK], trials)
    fastest = sorted(close, key=lambda c: trials[c].time_us)[: budget.finalists]
    return [c for c in batch if c in fastest]


def _race(
    finalists: list[Candidate], bench: Bench, budget: Budget, trials: dict[Candidate, Trial]
) -> Trial | None:
    """Fresh samples decide: the screening ones favour whoever was lucky in them."""
    running = _prepare(finalists, bench, trials)
    _sample(running, _rounds(running, budget, trials), bench, trials, keep_earlier=False)
    if len(running) > 2:
        # A 9 us kernel that beats cuBLAS by 5% head to head can lose by as much among five.
        ranked = sorted(running, key=lambda c: trials[c].time_us)
        best_of_backend = {c.backend: c for c in reversed(ranked)}.values()
        running = [c for c in running if c in ranked[:2] or c in best_of_backend]
        _sample(running, _rounds(running, budget, trials), bench, trials, keep_earlier=False)
    for leader in _within(TIE, running, trials):
        fault = bench.check(leader)
        if fault is None:
            return trials[leader]
        trials[leader] = replace(trials[leader], status=Status.WRONG, reason=fault)
    return None


def _rounds(running: list[Candidate], budget: Budget, trials: dict[Candidate, Trial]) -> int:
    if len(running) < 2:
        return MIN_ROUNDS
    round_us = sum(trials[c].time_us + SAMPLE_OVERHEAD_US for c in running)
    return max(round(budget.final_us / round_us), MIN_ROUNDS)


def _sample(
    running: list[Candidate],
    rounds: int,
    bench: Bench,
    trials: dict[Candidate, Trial],
    keep_earlier: bool = True,
) -> None:
    for candidate, samples in zip(running, bench.sample(running, rounds), strict=True):
        earlier = trials[candidate].samples_us if keep_earlier else ()
        trials[candidate] = replace(trials[candidate], samples_us=(*earlier, *samples))


def _prepare(
    candidates: list[Candidate], bench: Bench, trials: dict[Candidate, Trial]
) -> list[Candidate]:
    for trial in bench.prepare(candidates):
        if trial.status is not Status.OK or trial.candidate not in trials:
            trials[trial.candidate] = trial
    return [c for c in candidates if trials[c].status is Status.OK]


def _within(
    factor: float, candidates: list[Candidate], trials: dict[Candidate, Trial]
) -> list[Candidate]:
    best_us = min((trials[c].time_us for c in candidates), default=0.0)
    return [c for c in candidates if trials[c].time_us <= factor * best_us]
