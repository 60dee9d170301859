"""Chooses a candidate with no timing: the best guess that loads and is not known to be wrong."""

from collections.abc import Iterable, Sequence

from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Trials
from tilewright._core.store.journal import is_suspect
from tilewright._core.trial import CONDEMNED, Candidate, Trial
from tilewright._tuner.bench import Failures
from tilewright._tuner.tunable import Choice, Tunable
from tilewright._tuner.winners import Winners


def guesses(tunable: Tunable, winners: Winners) -> Sequence[Estimate]:
    """Order the seeds: this key's winners under other settings, nearby keys', then the rest."""
    seeds = tunable.space.seeds()
    places = {candidate: place for place, candidate in enumerate(past_winners(tunable, winners))}
    if not places:
        return seeds
    return sorted(seeds, key=lambda estimate: places.get(estimate.candidate, len(places)))


def past_winners(tunable: Tunable, winners: Winners) -> dict[Candidate, bool]:
    """List the winners that predict this key's, best first, and whether each is disputed."""
    if tunable.must_repeat() or tunable.is_bitwise:  # no time may decide the bits
        return {}
    entry, backends = winners.entry, tunable.space.scope("default").backends
    found = {c: entry.is_disputed(c) for s, c in entry.winners.items() if s.backends == backends}
    for past in winners.past_searches():
        # The model knows more of an op's problem on this card than another chip's winner does.
        if tunable.definition or not past.distance:
            found.setdefault(past.winner, past.is_disputed)
    return found


def first_that_loads(tunable: Tunable, estimates: Iterable[Estimate], known: Trials) -> Choice:
    """Load the estimates in turn. One that a process has died in is tried last."""
    suspects = {candidate for candidate, trial in known.items() if is_suspect(trial)}
    if suspects:
        estimates = sorted(estimates, key=lambda estimate: estimate.candidate in suspects)
    failures, failed = Failures(), []
    for candidate, time_us, *_ in estimates:
        trial = known.get(candidate)
        if trial and trial.status in CONDEMNED and candidate not in suspects:
            failed.append(trial)
            continue
        try:
            resources = tunable.load_guess(candidate)
        except Exception as error:
            failed.append(failures.add(candidate, error))
        else:
            return Choice(Trial(candidate, resources=resources), "predicted", time_us)
    raise failures.error(failed)


def unloaded(estimate: Estimate, is_miss: bool) -> Choice:
    """Choose a candidate on trust."""
    return Choice(Trial(estimate.candidate), "predicted", estimate.time_us, is_miss=is_miss)
