"""Screens what a guide proposes, races the finalists, and checks the winner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from tilewright._core.errors import NoKernelError
from tilewright._core.trial import Candidate, Status, Trial

# One sample can be 10% off, so only a clear loser is dropped on it.
HOPELESS = 1.25
CONTENDER = 1.06
SCREENING_SAMPLES = 4
# Any kernel's samples fall into two clusters this far apart, which is much for a short one.
SCATTER_US = 0.7
SHORT_US = 20
SHORT_SCREENING_SAMPLES = 8
# Finalists this close are tied, and the guide's order decides: picks repeat from run to run.
TIE = 1.002
# What a sample costs beyond the kernel: flushing L2 and recording events.
SAMPLE_OVERHEAD_US = 60
MIN_ROUNDS = 4

Trials = dict[Candidate, Trial]
Handicaps = Mapping[Candidate, float]  # factors on the times of some candidates
Scores = dict[Candidate, float]


@dataclass(frozen=True)
class Final:
    """The terms of the last race."""

    finalists: int
    time_us: float
    tie: float = TIE
    duel_below_us: float = float("inf")  # the best two of shorter kernels meet again


FINALS = {"quick": Final(3, 5_000), "default": Final(5, 18_000), "exhaustive": Final(12, 200_000)}


class Guide(Protocol):
    """Decides what is worth trying."""

    @property
    def handicaps(self) -> Handicaps: ...

    @property
    def order(self) -> Sequence[Candidate]:
        """All the candidates that may win. Of two that tie, the earlier does."""

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        """List untried candidates to time next. An empty list ends the screening."""


class Bench(Protocol):
    """Owns the clock and the hardware, so that the search needs neither."""

    def prepare(self, candidates: Sequence[Candidate]) -> Iterable[Trial]:
        """Ready each candidate, and yield trials in any order, with or without samples."""

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        """Take `rounds` samples of each prepared candidate, interleaved, in microseconds."""

    def check(self, candidate: Candidate) -> str | None:
        """Say what is wrong with a prepared candidate's result, if anything."""


def search(
    guide: Guide, bench: Bench, final: Final, trials: Trials, handicaps: Handicaps | None = None
) -> Trial:
    """Find the winner, and add to `trials`. What is in there is not screened again."""
    score = partial(scores, trials=trials, handicaps=handicaps or {})
    while True:
        while batch := guide.propose(trials):
            _screen(batch, guide, bench, trials)
        close = _within(CONTENDER, score(working(guide.order, trials)), SCATTER_US)
        ranked = _ranked(score(close))
        fastest = {*ranked[: final.finalists], *_best_of_each_backend(ranked)}
        if not fastest:
            raise all_failed(trials[c] for c in guide.order if c in trials)
        if winner := _race([c for c in close if c in fastest], bench, final, trials, score):
            return winner


def first_right(batches: Iterable[list[Candidate]], bench: Bench, trials: Trials) -> Trial:
    """Find the first candidate that passes the check. No time counts, so every run agrees."""
    for batch in batches:
        wanted = [c for c in batch if c not in trials or trials[c].status is Status.OK]
        if winner := _first_to_pass(_prepare(wanted, bench, trials), bench, trials):
            return winner
    raise all_failed(trials.values())


def working(candidates: Iterable[Candidate], trials: Mapping[Candidate, Trial]) -> list[Candidate]:
    return [c for c in candidates if c in trials and trials[c].status is Status.OK]


def scores(
    candidates: Iterable[Candidate], trials: Mapping[Candidate, Trial], handicaps: Handicaps
) -> Scores:
    return {c: trials[c].time_us * handicaps.get(c, 1.0) for c in candidates}


def all_failed(trials: Iterable[Trial]) -> NoKernelError:
    causes = {(trial.status.value, trial.reason): trial.candidate for trial in trials}
    lines = [f"\n  {c}: {status}: {reason}" for (status, reason), c in list(causes.items())[:8]]
    return NoKernelError("every candidate failed:" + "".join(lines))


def _screen(candidates: list[Candidate], guide: Guide, bench: Bench, trials: Trials) -> None:
    running = _prepare(candidates, bench, trials)
    _sample([c for c in running if not trials[c].samples_us], 1, bench, trials)
    hopeful = _within(HOPELESS, scores(working(guide.order, trials), trials, {}), SCATTER_US)
    is_short = any(trials[c].time_us < SHORT_US for c in hopeful)
    samples = SHORT_SCREENING_SAMPLES if is_short else SCREENING_SAMPLES
    _sample([c for c in running if c in hopeful], samples - 1, bench, trials)


def _race(
    finalists: list[Candidate],
    bench: Bench,
    final: Final,
    trials: Trials,
    score: Callable[[list[Candidate]], Scores],
) -> Trial | None:
    """Time the finalists afresh, as the screening's samples favour whoever was lucky in them."""
    running = _prepare(finalists, bench, trials)
    if len(running) > 1:
        _sample(running, _rounds(running, final, trials), bench, trials, keep_earlier=False)
    if len(running) > 2 and trials[running[0]].time_us < final.duel_below_us:
        # A 9 us kernel that beats cuBLAS by 5% head to head can lose by as much among five.
        ranked = _ranked(score(running))
        running = [c for c in running if c in (*ranked[:2], *_best_of_each_backend(ranked))]
        _sample(running, _rounds(running, final, trials), bench, trials, keep_earlier=False)
    return _first_to_pass(_within(final.tie, score(running)), bench, trials)


def _first_to_pass(leaders: list[Candidate], bench: Bench, trials: Trials) -> Trial | None:
    for leader in leaders:
        fault = bench.check(leader)
        if fault is None:
            return trials[leader]
        trials[leader] = replace(trials[leader], status=Status.WRONG, reason=fault)
    return None


def _best_of_each_backend(ranked: list[Candidate]) -> Iterable[Candidate]:
    return {c.backend: c for c in reversed(ranked)}.values()


def _rounds(running: list[Candidate], final: Final, trials: Trials) -> int:
    round_us = sum(trials[c].time_us + SAMPLE_OVERHEAD_US for c in running)
    return max(round(final.time_us / round_us), MIN_ROUNDS)


def _sample(
    running: list[Candidate], rounds: int, bench: Bench, trials: Trials, keep_earlier: bool = True
) -> None:
    if running:
        for candidate, samples in zip(running, bench.sample(running, rounds), strict=True):
            earlier = trials[candidate].samples_us if keep_earlier else ()
            trials[candidate] = replace(trials[candidate], samples_us=(*earlier, *samples))


def _prepare(candidates: list[Candidate], bench: Bench, trials: Trials) -> list[Candidate]:
    for trial in bench.prepare(candidates):
        if trial.status is not Status.OK or trial.candidate not in trials:
            trials[trial.candidate] = trial
    return working(candidates, trials)


def _ranked(times_us: Scores) -> list[Candidate]:
    return sorted(times_us, key=times_us.__getitem__)


def _within(factor: float, times_us: Scores, slack_us: float = 0) -> list[Candidate]:
    best_us = min(times_us.values(), default=0.0)
    return [c for c, us in times_us.items() if us <= max(factor * best_us, best_us + slack_us)]
