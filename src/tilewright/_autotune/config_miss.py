"""A `ConfigMiss` chooses among a user's configs, for a kernel or for a function."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from math import nan
from typing import Any, TypeVar

from triton.runtime.errors import OutOfResources

from tilewright._autotune.config_bench import ConfigBench
from tilewright._autotune.configs import Config
from tilewright._autotune.stopwatch import LONG_US
from tilewright._autotune.winners import DETERMINISTIC, Winners
from tilewright._core import settings
from tilewright._core.errors import NoKernelError, NotTunedError
from tilewright._core.search.neighbour_guide import Limits, NeighbourGuide, Precedent
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import (
    FINALS,
    Final,
    Trials,
    all_failed,
    first_right,
    search,
    working,
)
from tilewright._core.store.difference import not_tuned
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import call_of
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._triton.compiler import describe_error
from tilewright._tuner.policy import Miss

PATIENT = ("exhaustive", DETERMINISTIC)  # efforts that wait for every compilation
# What is compiled, where no clock can decide, of a space with a time budget but no max_trials.
MAX_UNCLOCKED_CONFIGS = 48

T = TypeVar("T")


class ConfigMiss(Miss[T]):
    def __init__(
        self,
        winners: Winners,
        key: dict[str, Any],
        listed: Sequence[Config],
        configs: dict[Candidate, Config],
    ) -> None:
        """`configs` are those of the `listed` that may win."""
        self._winners, self._listed, self._configs = winners, listed, configs
        self._settings = settings.current()
        self.store, self.key = winners.store, key
        self.scope = winners.scope(listed, configs, winners.effort(self._settings))
        self._is_timed = self.scope.effort != DETERMINISTIC
        self._limits = Limits(winners.options.max_trials, winners.options.time_budget_s)
        self._errors: list[Exception] = []
        self._past_winners: dict[Candidate, bool] = {}  # with whether each is disputed

    def __str__(self) -> str:
        return call_of(self.key)

    @property
    def candidates(self) -> Collection[Candidate]:
        return self._configs

    def save(self, change: Callable[[Entry], Entry]) -> Entry:
        return self._winners.save(self.key, change)

    def not_tuned(self, entry: Entry) -> NotTunedError:
        if entry.winners:
            return NotTunedError(
                f"mode is frozen, and {self} was tuned with other configs, limits or effort"
            )
        return not_tuned(str(self), self.key, self.store.stored_keys())

    def predictions(self, entry: Entry) -> list[Estimate]:
        """This key's winners come first, then those of nearby keys, then `perf_model`'s order."""
        if self._is_timed:
            self._past_winners = {c: entry.is_disputed(c) for c in entry.winners.values()}
            for precedent in self._winners.precedents(self.key):
                self._past_winners.setdefault(precedent.winner, precedent.is_disputed)
        order = dict.fromkeys([*self._past_winners, *self._by_model()])
        return [Estimate(candidate, nan) for candidate in order if candidate in self._configs]

    def failure(self, trials: list[Trial]) -> Exception:
        return _common_error(self._errors, len(trials)) or all_failed(trials)

    def _by_model(self) -> Iterable[Candidate]:
        return self._configs

    def _precedents(self) -> list[Precedent]:
        return self._winners.precedents(self.key)

    def _stored_winner(self, entry: Entry) -> Candidate | None:
        return self._winners.winner(self._listed, entry, self._configs, self._settings)

    def _warn_if_disputed(self, predicted: Candidate) -> None:
        if self._past_winners.get(predicted):
            self._winners.warn_of_dispute(self.key)

    def _worth_compiling(self) -> list[Candidate]:
        """These are compiled in the background, where no time can guide the choice."""
        if self._limits == Limits():
            return list(self._configs)
        guide = NeighbourGuide(list(self._configs), self._precedents(), self._limits)
        return guide.first_candidates([], self._limits.trials or MAX_UNCLOCKED_CONFIGS)

    def _final(self, is_interpreted: bool) -> Final:
        effort = "quick" if is_interpreted else self._settings.effort
        return replace(FINALS[effort], duel_below_us=LONG_US)

    def _search(
        self,
        entry: Entry,
        trials: Trials,
        bench: ConfigBench,
        final: Final,
        compiled: Collection[Candidate],
    ) -> tuple[Trial, bool]:
        """If some were `compiled` in the background, only those race."""
        is_patient = self.scope.effort in PATIENT
        # A config was skipped for the sake of others, which may since have gone.
        has_lost_rivals = set(working(entry.trials, entry.trials)) - self._configs.keys()
        if is_patient or self._limits.time_s or has_lost_rivals:
            for candidate in [c for c in trials if trials[c].status is Status.SKIPPED]:
                del trials[candidate]
        bench.waits_for_all |= is_patient
        try:
            if not self._is_timed:
                return self._first_right(trials, bench), bench.contested
            order = [c for c in self._configs if c in compiled] or list(self._configs)
            guide = self._guide(order, bench)
            bench.deadline = guide.deadline
            bench.trusted = [c for c in entry.winners.values() if not entry.is_disputed(c)]
            return search(guide, bench, final, trials), bench.contested
        except NoKernelError as error:
            raise _common_error(bench.errors, len(trials)) or error from error.__cause__

    def _guide(self, order: list[Candidate], bench: ConfigBench) -> NeighbourGuide:
        # Earlier winners always go first. But slow configs are left out only if no witness is lost.
        precedents = self._precedents()
        if self._settings.effort == "exhaustive" or any(p.is_disputed for p in precedents):
            precedents = [replace(precedent, trials={}) for precedent in precedents]
        return NeighbourGuide(order, precedents, self._limits, bench.verifier.disputed)

    def _first_right(self, trials: Trials, bench: ConfigBench) -> Trial:
        order, limits = list(self._configs), self._limits
        size = limits.trials or (MAX_UNCLOCKED_CONFIGS if limits.time_s else len(order))
        bench.drops_twins = False  # which of two is dropped depends on which compiled first
        return first_right((order[i : i + size] for i in range(0, len(order), size)), bench, trials)


def _common_error(errors: list[Exception], failures: int) -> Exception | None:
    """A mistake that every config meets is the caller's, and should look as it always does."""
    causes = {(type(error), describe_error(error)) for error in errors}
    is_common = len(errors) == failures and len(causes) == 1
    is_callers = is_common and not isinstance(errors[0], CandidateError | OutOfResources)
    return errors[0] if is_callers else None
