"""`resolve` decides what a miss does, for our ops and for users' kernels and functions alike."""

import json
import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from tilewright._core import settings
from tilewright._core.counts import COUNTS, remember_miss
from tilewright._core.errors import NotTunedError
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Trials, all_failed, working
from tilewright._core.store.entry import Entry, Scope, candidate_to_json
from tilewright._core.store.folder import Store
from tilewright._core.store.journal import Journal, JournalledTrials, is_suspect
from tilewright._core.store.turn import turn_to_search
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.pool import POOL
from tilewright._gpu.probe import capturing
from tilewright._triton.launches import watching_launches

logger = logging.getLogger("tilewright")

# Two searches at once would time each other. A hook may start one inside another.
SEARCHING = threading.RLock()
# Any other failure may have been the machine's (a full disk, no memory), so it is tried again.
CONDEMNED = (Status.WRONG, Status.FATAL)

T = TypeVar("T")


class Miss(ABC, Generic[T]):
    """A miss is a problem that no memo knows. It says how to do each step, but never when.

    `T` is the form in which its caller wants the choice. `str` of a miss names it in messages.
    """

    where: torch.device
    store: Store
    key: dict[str, Any]
    scope: Scope
    needs_search = True  # or else a prediction is its answer in every mode
    may_search = True

    @property
    @abstractmethod
    def candidates(self) -> Collection[Candidate]: ...

    @abstractmethod
    def stored(self, entry: Entry) -> T | None:
        """The result is a winner that still serves, if the entry has one."""

    @abstractmethod
    def not_tuned(self, entry: Entry) -> NotTunedError: ...

    @abstractmethod
    def predictions(self, entry: Entry) -> Iterable[Estimate]:
        """The likeliest winner comes first."""

    @abstractmethod
    def compile(self, estimate: Estimate) -> T:
        """This raises CandidateError if the candidate does not compile or does not fit."""

    @abstractmethod
    def compile_in_background(self, meanwhile: T) -> T: ...

    @abstractmethod
    def has_compiled(self) -> bool:
        """The answer is yes once all that `compile_in_background` started has finished."""

    @abstractmethod
    def search(self, entry: Entry, trials: Trials, journal: Journal) -> tuple[Trial, bool]:
        """This adds to `trials`, and returns the winner and whether its result is disputed."""

    @abstractmethod
    def measured(self, entry: Entry, trials: Trials, took_s: float) -> T: ...

    def is_covered(self) -> bool:
        """It has no winner of its own, but needs none."""
        return not self.needs_search

    def stand_in(self, entry: Entry) -> T:
        """`serve` mode runs this for what was not tuned. Each call of it counts as a miss."""
        return _predict(self, entry)

    def workload_entry(self) -> dict[str, Any] | None:
        """The result is None if `tilewright tune` could not tune it."""
        return None

    def load(self) -> Entry:
        return self.store.load(self.key)

    def save(self, change: Callable[[Entry], Entry]) -> Entry:
        return self.store.update(self.key, change)

    @property
    def path(self) -> Path | None:
        return self.store.path(self.key) if self.store.persists else None

    def journal(self) -> Journal:
        return Journal(self.path)

    def known_trials(self, entry: Entry) -> Trials:
        return entry.trials | self.journal().recover()

    def failure(self, trials: list[Trial]) -> Exception:
        return all_failed(trials)


@watching_launches(None)  # a function that is being tuned may call us; a search guards itself
def resolve(miss: Miss[T]) -> T:
    mode, entry = settings.current().mode, miss.load()
    if found := miss.stored(entry):
        return found
    if mode in ("frozen", "serve") and not miss.is_covered():
        if described := miss.workload_entry():
            remember_miss(described)
        if mode == "serve":
            return miss.stand_in(entry)
        COUNTS.misses += 1
        raise miss.not_tuned(entry)
    if mode == "predict" or not (miss.needs_search and miss.may_search) or capturing(miss.where):
        return _predict(miss, entry)
    if mode == "background" and not miss.has_compiled():
        return miss.compile_in_background(_predict(miss, entry))
    with SEARCHING:
        try:
            return _search_in_turn(miss)
        except torch.OutOfMemoryError:
            logger.warning("too little free memory to tune %s; using a predicted choice", miss)
        except CannotRestoreError as error:
            logger.warning("cannot tune %s, as %s; using a predicted choice", miss, error)
    return _predict(miss, miss.load())


def _search_in_turn(miss: Miss[T]) -> T:
    """Another thread or process may have searched while this one waited."""
    with turn_to_search(miss.path) as idle_ranks, POOL.borrowing(idle_ranks):
        entry = miss.load()
        if miss.scope not in entry.winners:
            return miss.stored(entry) or _search(miss, entry)
    # Loading the winner takes a while, which those who waited spend side by side.
    return miss.stored(entry) or _search(miss, entry)


def _predict(miss: Miss[T], entry: Entry) -> T:
    """The first prediction that compiles is taken, unless it is known to be wrong or fatal."""
    estimates, known, failures = miss.predictions(entry), miss.known_trials(entry), []
    if suspects := {c for c, trial in known.items() if is_suspect(trial)}:
        estimates = sorted(estimates, key=lambda estimate: estimate.candidate in suspects)
    for estimate in estimates:
        trial = known.get(estimate.candidate)
        if trial and trial.status in CONDEMNED and not is_suspect(trial):
            failures.append(trial)
            continue
        try:
            return miss.compile(estimate)
        except CandidateError as error:
            failures.append(Trial(estimate.candidate, error.status, str(error)))
    raise miss.failure(failures)


def _search(miss: Miss[T], entry: Entry) -> T:
    COUNTS.searches += 1
    start, scope, candidates = time.perf_counter(), miss.scope, miss.candidates
    with closing(miss.journal()) as journal:
        known = entry.trials | journal.recover()
        journal.suspects = {c for c, trial in known.items() if is_suspect(trial)}
        lasting = (Status.OK, Status.SKIPPED, *CONDEMNED)
        valid = (c for c in known if c in candidates and c not in journal.suspects)
        trials = JournalledTrials(
            {c: known[c] for c in valid if known[c].status in lasting}, journal
        )
        try:
            winner, is_disputed = miss.search(entry, trials, journal)
        except Exception:
            if not working(trials, trials) and len(trials) >= len(candidates):
                journal.discard()  # the fault is likelier the caller's than every candidate's
            raise

        def publish(latest: Entry) -> Entry:
            # A winner from before this search is one that `stored` has turned down.
            earlier = latest.winners.get(scope)
            if earlier == entry.winners.get(scope) or earlier not in candidates:
                latest.winners.pop(scope, None)
            return latest.merged(trials, scope, winner.candidate, is_disputed)

        saved = miss.save(publish)
        journal.discard()
    took_s = time.perf_counter() - start
    _announce(str(miss), saved.trials[saved.winners[scope]], trials, took_s)
    return miss.measured(saved, trials, took_s)


def _announce(subject: str, chosen: Trial, trials: Trials, took_s: float) -> None:
    for trial in trials.values():
        if trial.reason:
            is_grave = trial.status in (Status.WRONG, Status.FATAL)
            level = logging.WARNING if is_grave else logging.INFO
            logger.log(level, "%s: rejected %s: %s", subject, trial.candidate, trial.reason)
    message = (
        f"tuned {subject} in {took_s:.2f} s: {chosen.candidate} "
        f"({chosen.time_us:.1f} us, best of {len(trials)})"
    )
    logger.info(message)
    if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
        print(f"tilewright: {message}")
    if os.environ.get("TILEWRIGHT_PRINT_JSON") == "1":
        line = {"tuned": subject, "choice": candidate_to_json(chosen.candidate)}
        figures = {"time_us": chosen.time_us, "trials": len(trials), "took_s": took_s}
        print(json.dumps(line | figures), file=sys.stderr)
