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
from tilewright._autotune.shelf import Shelf
from tilewright._autotune.stopwatch import LONG_US, judge_of
from tilewright._core import settings
from tilewright._core.difference import not_tuned
from tilewright._core.errors import NoKernelError, NotTunedError
from tilewright._core.journal import Journal
from tilewright._core.neighbour_guide import Limits, NeighbourGuide
from tilewright._core.record import Record
from tilewright._core.search import FINALS, Trials, all_failed, search, working
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.probe import capturing
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import in_background
from tilewright._tuner.choose import SEARCHING, announce

logger = logging.getLogger("tilewright")

CONDEMNED = (Status.WRONG, Status.FATAL)
# What background mode compiles of a space that has a time budget but no max_trials.
MAX_BACKGROUND_CONFIGS = 48


@dataclass
class Guess:
    """A config that is used, unmeasured, while the settings stay as they are."""

    config: Config
    settings: Hashable
    builder: Builder = field(default_factory=Builder)
    compiling: Collection[Candidate] = ()
    is_compiled: Callable[[], bool] = bool

    def holds(self) -> bool:
        return self.settings == settings.fingerprint() and not self.is_compiled()


class Miss:
    def __init__(self, call: Call, options: Options, shelf: Shelf, earlier: Guess | None) -> None:
        self._call, self._options, self._shelf, self._earlier = call, options, shelf, earlier
        self._settings = settings.current()
        self._offer = call.offer()
        self._key = shelf.key(call)
        self._scope = shelf.scope(call, self._offer, self._settings.effort)
        self._limits = Limits(options.max_trials, options.time_budget_s)
        self.contested = False

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self._key["arguments"].items())
        return f"{self._key['kernel']}({arguments})"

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
        if mode == "background" and not (earlier and earlier.is_compiled()):
            return self._compile_behind(self._guess(record))
        with SEARCHING:
            record = self._shelf.load(self._key)
            try:
                return keep(kept() or self._stored(record) or self._measure(record))
            except torch.OutOfMemoryError:
                logger.warning("too little free memory to tune %s; using a guess", self)
        return self._guess(record)

    def _stored(self, record: Record) -> Config:
        if len(self._offer) == 1:
            return next(iter(self._offer.values()))
        if winner := self._shelf.winner(record, self._scope, self._offer):
            try:
                loaded_kernel(self._call, self._offer[winner])
            except Exception:
                return None  # an argument outside the key has changed what it compiles to
            return self._offer[winner]
        return None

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
        nearby = (precedent.winner for precedent in self._shelf.precedents(self._key))
        preferred = dict.fromkeys(
            [*record.winners.values(), *nearby, *map(candidates.get, by_model)]
        )
        builder, failures, errors = Builder(), [], []
        for candidate in (c for c in preferred if c in self._offer):
            assert candidate is not None
            if candidate in known and known[candidate].status in CONDEMNED:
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
                return Guess(config, settings.fingerprint(), builder)
        raise _common_error(errors, len(failures)) or all_failed(failures)

    def _compile_behind(self, guess: Guess) -> Guess:
        chosen = list(self._offer)
        if self._limits != Limits():
            guide = NeighbourGuide(chosen, self._shelf.precedents(self._key), self._limits)
            chosen = guide.opening([], self._limits.trials or MAX_BACKGROUND_CONFIGS)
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
            trials = self._still_valid(record.trials | journal.recover())
            try:
                winner = self._search(record, trials, journal)
            except Exception:
                if not working(self._offer, trials) and len(trials) >= len(self._offer):
                    journal.discard()  # the fault is likelier the caller's than every config's
                raise

            def change(stored: Record) -> Record:
                earlier = stored.winners.get(self._scope)
                # The winner that was stored before this search is one that no longer loads.
                if earlier == record.winners.get(self._scope):
                    stored.winners.pop(self._scope, None)
                return stored.merged(trials, self._scope, winner.candidate)

            saved = self._shelf.save(self._key, change)
            journal.discard()
        chosen = saved.trials[saved.winners[self._scope]]
        tuner, config = call.tuner, self._offer[chosen.candidate]
        tuner.bench_time = time.perf_counter() - start
        tuner.configs_timings = {
            self._offer[c]: _quantiles_ms(trial) for c, trial in trials.items()
        }
        announce(str(self), chosen, trials, tuner.bench_time)
        if pre_hook := user_hook(tuner, "pre_hook"):
            pre_hook(call.hook_arguments(config), reset_only=True)
        return config

    def _still_valid(self, known: Trials) -> Trials:
        """Failures may have been the machine's, and a config was skipped for the sake of others."""
        valid = {Status.OK, *CONDEMNED}
        is_patient = self._settings.effort == "exhaustive" or self._limits.time_s
        if not is_patient and all(c in self._offer for c in working(known, known)):
            valid.add(Status.SKIPPED)
        return {
            c: trial for c, trial in known.items() if c in self._offer and trial.status in valid
        }

    def _search(self, record: Record, trials: Trials, journal: Journal) -> Trial:
        call, effort, earlier = self._call, self._settings.effort, self._earlier
        order, limits = list(self._offer), self._limits
        if earlier and earlier.compiling:
            order = [c for c in order if c in earlier.compiling] or order
        precedents = self._shelf.precedents(self._key)
        if effort == "exhaustive":  # earlier winners still go first, but nothing is left out
            precedents = [replace(precedent, trials={}) for precedent in precedents]
        final = replace(FINALS["quick" if call.interpreted else effort], duel_below_us=LONG_US)
        if judge_of(call.tuner):
            final = replace(final, tie=1)
        builder = earlier.builder if earlier else Builder()
        bench = KernelBench(call, self._offer, self._options, trials, journal, builder)
        guide = NeighbourGuide(order, precedents, limits, bench.jury.disputed)
        bench.deadline, bench.trusted = guide.deadline, list(record.winners.values())
        bench.waits_for_all |= effort == "exhaustive"
        with closing(bench), bench.memory.protected():
            try:
                winner = search(guide, bench, final, trials)
            except NoKernelError as error:
                raise _common_error(bench.errors, len(trials)) or error from error.__cause__
            self.contested = bench.contested
        return winner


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
