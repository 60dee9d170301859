"""A sweep times a whole space, and spends the most samples where the best is decided."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright._core.search.search import SAMPLE_OVERHEAD_US, Bench, Trials, working
from tilewright._core.trial import Candidate, Status

# Those within a factor of the best are timed afresh: for this long, in at least this many rounds.
# Keeping their earlier samples would make the best look as fast as its luckiest draw.
PASSES = ((1.6, 0, 3), (1.15, 400, 4), (1.05, 1500, 8))


def sweep(candidates: Sequence[Candidate], bench: Bench) -> Trials:
    trials = {trial.candidate: trial for trial in bench.prepare(candidates)}
    running = working(candidates, trials)
    _time(running, 1, bench, trials)
    for factor, spend_us, least_rounds in PASSES if running else ():
        best_us = min(trials[c].time_us for c in running)
        running = [c for c in running if trials[c].time_us <= factor * best_us]
        rounds = max(round(spend_us / (best_us + SAMPLE_OVERHEAD_US)), least_rounds)
        _time(running, rounds, bench, trials)
    for leader in sorted(working(candidates, trials), key=lambda c: trials[c].time_us):
        if (fault := bench.check(leader)) is None:
            break
        trials[leader] = replace(trials[leader], status=Status.WRONG, reason=fault)
    return trials


def _time(candidates: list[Candidate], rounds: int, bench: Bench, trials: Trials) -> None:
    for candidate, samples in zip(candidates, bench.sample(candidates, rounds), strict=True):
        trials[candidate] = replace(trials[candidate], samples_us=tuple(samples))
