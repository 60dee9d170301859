"""What a call does whose key is not in `.cache`: look in the store, guess or search."""

import logging
import time
from collections.abc import Callable, Collection, Hashable
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import quantiles
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from tilewright._autotune.bench import KernelBench
from tilewright._autotune.builds import Builder, loaded_kernel
from tilewright._autotune.call import Call, Config, user_hook
from tilewright._autotune.options import Options
from tilewright._autotune.shelf import DETERMINISTIC, Shelf
from tilewright._autotune.stopwatch import LONG_US, judge_of
from tilewright._core import settings
from tilewright._core.difference import not_tuned
from tilewright._core.errors import NoKernelError, NotTunedError
from tilewright._core.journal import Journal, is_suspect
from tilewright._core.neighbour_guide import Limits, NeighbourGuide
from tilewright._core.record import Record
from tilewright._core.search import FINALS, Trials, all_failed, first_right, search, working
from tilewright._core.store import call_of
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.probe import capturing
from tilewright._torch.switches import is_deterministic
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import in_background, tell_listener
from tilewright._tuner.choose import SEARCHING, announce

logger = logging.getLogger("tilewright")

CONDEMNED = (Status.WRONG, Status.FATAL)
PATIENT = ("exhaustive", DETERMINISTIC)  # efforts that wait for every compilation
# What is compiled, where no clock can decide, of a space with a time budget but no max_trials.
MAX_UNCLOCKED_CONFIGS = 48


def _conditions() -> Hashable:
    return settings.fingerprint(), is_deterministic()


@dataclass
class Guess:
    """A config that no race chose, which is used while the settings stay as they are."""

    config: Config
    builder: Builder = field(default_factory=Builder)
    compiling: Collection[Candidate] = ()
    is_compiled: Callable[[], bool] = bool
    conditions: Hashable = field(default_factory=_conditions)

    def holds(self) -> bool:
        return self.conditions == _conditions() and not self.is_compiled()


class Miss:
    def __init__(self, call: Call, options: Options, shelf: Shelf, earlier: Guess | None) -> None:
        self._call, self._options, self._shelf, self._earlier = call, options, shelf, earlier
        self._settings = settings.current()
        self._offer = call.offer()
        self._key = shelf.key(call)
        self._scope = shelf.scope(call, self._offer, shelf.effort(self._settings))
        self._is_timed = self._scope.effort != DETERMINISTIC
        self._limits = Limits(options.max_trials, options.time_budget_s)

    def __str__(self) -> str:
        return call_of(self._key)

    def resolve(self, keep: Callable[[Config], Any], kept: Callable[[], Config]) -> Config | Guess:
        """`keep` enters a winner in `.cache`, and `kept` looks for one that another thread has."""
        call, mode, earlier = self._call, self._settings.mode, self._earlier
        record = self._shelf.load(self._key)
        if config := self._stored(record):
            return keep(config)
        if call.kwargs.get("warmup"):
            return self._guess(record)
        if mode == "frozen":
            raise self._not_tuned(record)
        if mode == "predict" or capturing(call.where):
            return self._guess(record)
        if mode == "background" and self._is_timed and not (earlier and earlier.is_compiled()):
            return self._compile_behind(self._guess(record))
        with SEARCHING:
            record = self._shelf.load(self._key)
            try:
                return keep(kept() or self._stored(record) or self._measure(record))
            except torch.OutOfMemoryError:
                logger.warning("too little free memory to tune %s; using a guess", self)
            except CannotRestoreError as error:
                logger.warning("cannot tune %s, as %s; using a guess", self, error)
        return self._guess(record)

    def _stored(self, record: Record) -> Config:
        if len(self._offer) == 1:
            return next(iter(self._offer.values()))
        if winner := self._shelf.winner(self._call, record, self._offer, self._settings):
            try:
                loaded_kernel(self._call, self._offer[winner])
            except Exception:
                return None  # an argument outside the key has changed what it compiles to
            return self._adopt(record, winner, record.trials)
        return None

    def _adopt(
        self, record: Record, winner: Candidate, trials: Trials, took_s: float | None = None
    ) -> Config:
        """Does for a winner what stock does. `took_s` is None for a stored one."""
        tuner, config, offer = self._call.tuner, self._offer[winner], self._offer
        if record.is_disputed(winner):
            self._shelf.warn_of_dispute(self._key)
        tuner.configs_timings = {
            offer[c]: _quantiles_ms(t) for c, t in trials.items() if c in offer
        }
        if took_s is not None:
            tuner.bench_time = took_s
            if pre_hook := user_hook(tuner, "pre_hook"):
                pre_hook(self._call.hook_arguments(config), reset_only=True)
        tell_listener(tuner, self._call.key(), config, took_s)
        return config

    def _not_tuned(self, record: Record) -> NotTunedError:
        if record.winners:
            return NotTunedError(
                f"mode is frozen, and {self} was tuned with other configs, limits or effort"
            )
        return not_tuned(str(self), self._key, (r.key for r in self._shelf.store.records()))

    def _guess(self, record: Record) -> Guess:
        """The first that loads of: this key's winners, nearby keys', perf_model's order."""
        known = record.trials | self._journal().recover()
        by_model = map(id, self._call.by_model(list(self._offer.values())))
        candidates = {id(config): candidate for candidate, config in self._offer.items()}
        # Each earlier winner, with whether it is disputed.
        earlier = {c: record.is_disputed(c) for c in record.winners.values()}
        for precedent in self._shelf.precedents(self._key):
            earlier.setdefault(precedent.winner, precedent.is_disputed)
        earlier = earlier if self._is_timed else {}
        suspects = {c for c, trial in known.items() if is_suspect(trial)}
        preferred = dict.fromkeys([*earlier, *map(candidates.__getitem__, by_model)])
        builder, failures, errors = Builder(), [], []
        for candidate in sorted(
            filter(self._offer.__contains__, preferred), key=suspects.__contains__
        ):
            if candidate in known.keys() - suspects and known[candidate].status in CONDEMNED:
                failures.append(known[candidate])
                continue
            config = self._offer[candidate]
            builder.submit([build := builder.plan(self._call, config)], urgent=True)
            try:
                build.finish()
                loaded_kernel(self._call, config)
            except Exception as error:
                errors.append(error)
                failures.append(Trial(candidate, Status.COMPILE_ERROR, describe_error(error)))
            else:
                if earlier.get(candidate):
                    self._shelf.warn_of_dispute(self._key)
                return Guess(config, builder)
        raise _common_error(errors, len(failures)) or all_failed(failures)

    def _compile_behind(self, guess: Guess) -> Guess:
        chosen = list(self._offer)
        if self._limits != Limits():
            guide = NeighbourGuide(chosen, self._shelf.precedents(self._key), self._limits)
            chosen = guide.opening([], self._limits.trials or MAX_UNCLOCKED_CONFIGS)
        builds = [guess.builder.plan(self._call, self._offer[c]) for c in chosen]
        front_end = in_background(lambda: guess.builder.submit(builds))
        guess.compiling = chosen
        guess.is_compiled = lambda: not front_end.is_alive() and all(b.done() for b in builds)
        return guess

    def _journal(self) -> Journal:
        store = self._shelf.store
        return Journal(store.path(self._key) if store.persists else None)

    def _measure(self, record: Record) -> Config:
        call, start = self._call, time.perf_counter()
        if self._earlier is None:
            call.zero_what_is_asked()
        with closing(self._journal()) as journal:
            known = record.trials | journal.recover()
            suspects = [c for c, trial in known.items() if is_suspect(trial)]
            trials = self._still_valid({c: t for c, t in known.items() if c not in suspects})
            try:
                winner, is_disputed = self._search(record, trials, suspects, journal)
            except Exception:
                if not working(self._offer, trials) and len(trials) >= len(self._offer):
                    journal.discard()  # the fault is likelier the caller's than every config's
                raise

            def change(stored: Record) -> Record:
                earlier = stored.winners.get(self._scope)
                # The winner that was stored before this search is one that no longer loads.
                if earlier == record.winners.get(self._scope):
                    stored.winners.pop(self._scope, None)
                return stored.merged(trials, self._scope, winner.candidate, is_disputed)

            saved = self._shelf.save(self._key, change)
            journal.discard()
        chosen, took_s = saved.winners[self._scope], time.perf_counter() - start
        announce(str(self), saved.trials[chosen], trials, took_s)
        return self._adopt(saved, chosen, trials, took_s)

    def _still_valid(self, known: Trials) -> Trials:
        """Failures may have been the machine's, and a config was skipped for the sake of others."""
        valid = {Status.OK, *CONDEMNED}
        is_patient = self._scope.effort in PATIENT or self._limits.time_s
        if not is_patient and all(c in self._offer for c in working(known, known)):
            valid.add(Status.SKIPPED)
        return {
            c: trial for c, trial in known.items() if c in self._offer and trial.status in valid
        }

    def _search(
        self, record: Record, trials: Trials, suspects: list[Candidate], journal: Journal
    ) -> tuple[Trial, bool]:
        """The winner, and whether its result is disputed."""
        builder = self._earlier.builder if self._earlier else Builder()
        bench = KernelBench(self._call, self._offer, self._options, trials, journal, builder)
        bench.suspects = suspects
        bench.waits_for_all |= self._scope.effort in PATIENT
        with closing(bench), bench.memory.protected():
            try:
                if self._is_timed:
                    return self._fastest(record, trials, bench), bench.contested
                return self._first_right(trials, bench), bench.contested
            except NoKernelError as error:
                raise _common_error(bench.errors, len(trials)) or error from error.__cause__

    def _fastest(self, record: Record, trials: Trials, bench: KernelBench) -> Trial:
        call, effort, earlier = self._call, self._settings.effort, self._earlier
        order = list(self._offer)
        if earlier and earlier.compiling:
            order = [c for c in order if c in earlier.compiling] or order
        # Earlier winners always go first. But slow configs are left out only if no witness is lost.
        precedents = self._shelf.precedents(self._key)
        if effort == "exhaustive" or any(precedent.is_disputed for precedent in precedents):
            precedents = [replace(precedent, trials={}) for precedent in precedents]
        final = replace(FINALS["quick" if call.interpreted else effort], duel_below_us=LONG_US)
        if judge_of(call.tuner):
            final = replace(final, tie=1)
        guide = NeighbourGuide(order, precedents, self._limits, bench.jury.disputed)
        bench.deadline = guide.deadline
        bench.trusted = [c for c in record.winners.values() if not record.is_disputed(c)]
        return search(guide, bench, final, trials)

    def _first_right(self, trials: Trials, bench: KernelBench) -> Trial:
        order, limits = list(self._offer), self._limits
        size = limits.trials or (MAX_UNCLOCKED_CONFIGS if limits.time_s else len(order))
        bench.drops_twins = False  # which of two is dropped depends on which compiled first
        return first_right((order[i : i + size] for i in range(0, len(order), size)), bench, trials)


def _common_error(errors: list[Exception], failures: int) -> Exception | None:
    """A mistake that every config meets is the caller's, and should look as it always does."""
    causes = {(type(error), describe_error(error)) for error in errors}
    is_common = len(errors) == failures and len(causes) == 1
    return (
        errors[0]
        if is_common and not isinstance(errors[0], CandidateError | OutOfResources)
        else None
    )


def _quantiles_ms(trial: Trial) -> list[float]:
    """As stock has them: the typical time, then the 20th and 80th percentiles."""
    if trial.status is not Status.OK:
        return [float("inf")] * 3
    fifths = quantiles(trial.samples_us * 2, n=5, method="inclusive")
    return [time_us / 1e3 for time_us in (trial.time_us, fifths[0], fifths[-1])]
