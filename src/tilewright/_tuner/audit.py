"""Tries every config of a user's kernel or function, in a program under `tilewright check`.

Each audit is saved as a store of one entry, in the folder that the command reads afterwards. The
user's own store is neither read nor written.
"""

import os
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tilewright._core.errors import NoKernelError
from tilewright._core.search.search import Trials, search, working
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import Store
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, Status, Trial, typical
from tilewright._triton.launches import watching_launches
from tilewright._tuner.bench import Bench
from tilewright._tuner.options import Options
from tilewright._tuner.policy import SEARCHING
from tilewright._tuner.tunable import Choice, SearchStart, Tunable
from tilewright._tuner.voting import ByAgreement

FOLDER = os.environ.get("TILEWRIGHT_CHECK")
EFFORT = "default"  # so the times are like those in a bundle
SECOND_ROUNDS = 20


def is_on() -> bool:
    return bool(FOLDER)


def without_limits(options: Options) -> Options:
    return replace(options, max_trials=None, time_budget_s=None, bucket={}, explore=False)


@watching_launches(None)  # as for a search
def audit(tunable: Tunable, in_use: Candidate | None = None) -> Choice:
    """Try and check every candidate, and choose one for the program to go on with.

    `in_use` is one that the program has chosen itself. It stays, unless it is at fault.
    """
    assert FOLDER
    key, trials = tunable.key, Trials()
    store = Store(Path(FOLDER, f"{time.time_ns()}-{os.getpid()}"))
    store.update(key, lambda entry: entry)  # so that the command finds the journal, after a death
    with SEARCHING, closing(Journal(store.path(key))) as journal:
        bench = Bench(tunable, trials, journal, distrusts_all=True)
        bench.leave_nothing_out()
        with bench:
            winner = _winner(tunable, bench, trials, in_use)
            common_error = bench.failures.common_error(len(trials))
            error = bench.failures.error(trials.values())
    if common_error:  # the call's own mistake, which is no finding about its configs
        raise common_error
    entry = Entry(key, trials)
    if winner:
        winners = {tunable.space.scope(EFFORT): winner}
        entry = replace(entry, winners=winners, timed_call=tunable.timed_call(winner))
    store.update(key, lambda _: entry)
    if winner:
        return Choice(trials[winner], "measured", trials[winner].time_us, trials)
    for trial in trials.values():
        if trial.status is Status.WRONG:  # it does run, and later kernels are still to be checked
            return Choice(Trial(trial.candidate), "predicted", 0.0)
    raise error


def _winner(
    tunable: Tunable, bench: Bench, trials: Trials, in_use: Candidate | None
) -> Candidate | None:
    guide, final = tunable.space.guide(SearchStart("exhaustive", ())), bench.stopwatch.final(EFFORT)
    try:
        winner = search(guide, bench, final, trials).candidate
    except NoKernelError:  # the trials say why
        return None
    for candidate in working(trials, trials):
        trials[candidate] = _judged(trials[candidate], bench)
    right = working(guide.order, trials)
    if in_use and in_use in right:
        winner = in_use
    elif tunable.must_repeat():
        winner = right[0]
    elif tunable.is_bitwise and all(trials[c].agrees is not False for c in right):
        bench.insist_on_bits_of(right[0])
        winner = search(guide, bench, final, trials).candidate
    # A disturbance only adds time, and must not fail a build.
    (again_us,) = bench.sample([winner], SECOND_ROUNDS)
    samples_us = min(trials[winner].samples_us, tuple(again_us), key=typical)
    trials[winner] = replace(trials[winner], samples_us=samples_us)
    return winner


def _judged(trial: Trial, bench: Bench) -> Trial:
    """Check a config that a search would not have, as it does not lead."""
    checker = bench.checker
    fault, is_disputed, rival = checker.check(trial.candidate)
    if fault:
        return replace(trial, status=Status.WRONG, reason=fault)
    if is_disputed and rival and isinstance(checker, ByAgreement):
        difference = checker.difference(trial.candidate, rival)
        reason = f"no result has a majority. Against {rival}, {difference}"
        return replace(trial, agrees=False, reason=reason)
    return trial
