"""Runs one search for a tunable, and stores and announces its result."""

import json
import logging
import os
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from tilewright._core import ledger
from tilewright._core.counts import COUNTS
from tilewright._core.errors import NoKernelError
from tilewright._core.ledger import Gain
from tilewright._core.patches import LOST_KERNELS
from tilewright._core.search.search import Trials, first_right, search, working
from tilewright._core.store.entry import Entry, candidate_to_json
from tilewright._core.store.journal import Journal, JournalledTrials, is_suspect
from tilewright._core.trial import CONDEMNED, Candidate, Status, Trial, config_name
from tilewright._tuner.bench import Bench
from tilewright._tuner.tunable import Build, Choice, SearchStart, Tunable
from tilewright._tuner.winners import DETERMINISTIC, Winners

logger = logging.getLogger("tilewright")

PATIENT = ("exhaustive", DETERMINISTIC)  # efforts that wait for every compilation


def measure(
    tunable: Tunable, winners: Winners, start: SearchStart, builds: Mapping[Candidate, Build]
) -> Choice:
    """Search, and publish the winner. `builds` are those that were made in the background."""
    COUNTS.searches += 1
    began_s, scope = time.perf_counter(), tunable.space.scope(start.effort)
    turned_down = winners.entry.winners.get(scope)  # or else there would be no search
    with closing(winners.journal()) as journal:
        trials = _reusable_trials(tunable, winners.entry, journal, start.effort)
        with Bench(tunable, trials, journal, builds) as bench:
            bench.waits_for_all |= start.effort in PATIENT
            bench.trusted = [
                c for c in winners.entry.winners.values() if not winners.entry.is_disputed(c)
            ]
            try:
                winner = _race_until_nothing_is_lost(tunable, bench, start, trials)
            except NoKernelError as error:
                if not working(trials, trials) and len(trials) >= len(tunable.space.seeds()):
                    journal.discard()  # the fault is likelier the caller's than every candidate's
                raise bench.failures.common_error(len(trials)) or error from error.__cause__
            is_disputed = bench.is_disputed
            if tunable.signature():
                _note_agreement(tunable, bench, trials, winner.candidate)
        timed_call = tunable.timed_call(winner.candidate)

        def publish(latest: Entry) -> Entry:
            rival = latest.winners.get(scope)
            if rival and (rival == turned_down or not tunable.space.admits(rival)):
                del latest.winners[scope]
            merged = latest.merged(trials, scope, winner.candidate, is_disputed)
            return replace(merged, timed_call=timed_call or merged.timed_call)

        winners.save(publish)
        journal.discard()
    took_s, entry = time.perf_counter() - began_s, winners.entry
    chosen = entry.trials[entry.winners[scope]]
    _announce(tunable, chosen, trials, took_s)
    return Choice(chosen, "measured", chosen.time_us, entry.trials, took_s)


def _reusable_trials(tunable: Tunable, entry: Entry, journal: Journal, effort: str) -> Trials:
    """Gather the trials of earlier searches that need not be made again."""
    known = entry.trials | journal.recover()
    journal.suspects = {c for c, trial in known.items() if is_suspect(trial)}
    admitted = {c: trial for c, trial in known.items() if tunable.space.admits(c)}
    lasting = [Status.OK, *CONDEMNED]
    # A candidate was skipped for the sake of faster ones, which may since have gone.
    has_lost_rivals = any(c not in admitted for c in working(entry.trials, entry.trials))
    if not (has_lost_rivals or effort in PATIENT or tunable.options.time_budget_s):
        lasting.append(Status.SKIPPED)
    reusable = {
        candidate: trial
        for candidate, trial in admitted.items()
        if trial.status in lasting and candidate not in journal.suspects
    }
    return JournalledTrials(reusable, journal)


def _race_until_nothing_is_lost(
    tunable: Tunable, bench: Bench, start: SearchStart, trials: Trials
) -> Trial:
    """Race again if a broken patch takes kernels away, so that their budget goes to the others."""
    while True:
        lost = len(LOST_KERNELS)
        try:
            winner = _race(tunable, bench, start, trials)
        except NoKernelError:
            if len(LOST_KERNELS) == lost:
                raise
        else:
            if len(LOST_KERNELS) == lost:
                return winner


def _race(tunable: Tunable, bench: Bench, start: SearchStart, trials: Trials) -> Trial:
    space = tunable.space
    if start.effort == DETERMINISTIC or tunable.is_bitwise:
        bench.leave_nothing_out()
        order = [estimate.candidate for estimate in space.seeds()]
        size = tunable.options.untimed_batch(len(order))
        batches = (order[i : i + size] for i in range(0, len(order), size))
        first = first_right(batches, bench, trials)
        if start.effort == DETERMINISTIC:
            return first
        bench.insist_on_bits_of(first.candidate)
    guide = space.guide(replace(start, results_differ=bench.checker.results_differ))
    return search(guide, bench, bench.stopwatch.final(start.effort), trials, guide.handicaps)


def _note_agreement(tunable: Tunable, bench: Bench, trials: Trials, winner: Candidate) -> None:
    """Keep what the check has shown of the losers, as an export may ship one that is as fast."""
    for candidate in working(trials, trials):
        agrees = bench.checker.agrees(candidate, winner)
        if agrees is not None:
            is_new_tile = tunable.changes_tile(candidate)
            trials[candidate] = replace(trials[candidate], agrees=agrees, changes_tile=is_new_tile)


def note_gain(tunable: Tunable, choice: Choice) -> None:
    """Tell the summary what runs a problem, beside PyTorch's own or the config it started from."""
    gain, trials = Gain(config_name(choice.candidate)), choice.trials
    if choice.source != "predicted":
        rivals, before = [c for c in trials if c.backend == "torch"], "PyTorch's"
        if tunable.is_optional:
            rivals, before = [tunable.space.seeds()[0].candidate], "its own config"
        before_us = min((trials[c].time_us for c in working(rivals, trials)), default=0.0)
        gain = Gain(gain.choice, choice.time_us, before, before_us)
    ledger.note_gain(str(tunable), gain)


def _announce(tunable: Tunable, chosen: Trial, trials: Trials, took_s: float) -> None:
    subject = str(tunable)
    for trial in trials.values():
        if trial.reason:
            is_news = trial.status in CONDEMNED and not tunable.space.is_invented(trial.candidate)
            level = logging.WARNING if is_news else logging.INFO
            logger.log(level, "%s: rejected %s: %s", subject, trial.candidate, trial.reason)
    verb = "explored" if tunable.is_optional else "tuned"
    message = (
        f"{verb} {subject} in {took_s:.2f} s: {chosen.candidate} "
        f"({chosen.time_us:.1f} us, best of {len(trials)})"
    )
    logger.info(message)
    if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
        print(f"tilewright: {message}")
    if os.environ.get("TILEWRIGHT_PRINT_JSON") == "1":
        line = {"tuned": subject, "choice": candidate_to_json(chosen.candidate)}
        figures = {"time_us": chosen.time_us, "trials": len(trials), "took_s": took_s}
        print(json.dumps(line | figures), file=sys.stderr)
