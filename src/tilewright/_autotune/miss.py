"""A `KernelMiss` is a call of a user's kernel whose key is not in `.cache`."""

from collections.abc import Callable, Collection, Hashable
from contextlib import closing
from dataclasses import dataclass, field, replace
from math import nan
from statistics import quantiles

from triton.runtime.errors import OutOfResources

from tilewright._autotune.bench import KernelBench
from tilewright._autotune.builds import Builder, loaded_kernel
from tilewright._autotune.call import Call, Config, user_hook
from tilewright._autotune.stopwatch import LONG_US, judge_of
from tilewright._autotune.stored_winners import DETERMINISTIC, StoredWinners
from tilewright._core import settings
from tilewright._core.errors import NoKernelError, NotTunedError
from tilewright._core.search.neighbour_guide import Limits, NeighbourGuide
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import FINALS, Trials, all_failed, first_right, search, working
from tilewright._core.store.difference import not_tuned
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import call_of
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._torch.switches import is_deterministic
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import in_background, tell_listener
from tilewright._tuner.policy import Miss

PATIENT = ("exhaustive", DETERMINISTIC)  # efforts that wait for every compilation
# What is compiled, where no clock can decide, of a space with a time budget but no max_trials.
MAX_UNCLOCKED_CONFIGS = 48


def _conditions() -> Hashable:
    return settings.fingerprint(), is_deterministic()


@dataclass
class Guess:
    """A guess is a config that no race chose. It is used while the settings stay as they are."""

    config: Config
    builder: Builder = field(default_factory=Builder)
    compiling: Collection[Candidate] = ()
    is_compiled: Callable[[], bool] = bool
    conditions: Hashable = field(default_factory=_conditions)

    def holds(self) -> bool:
        return self.conditions == _conditions() and not self.is_compiled()


class KernelMiss(Miss[Config | Guess]):
    """`keep` enters a winner in `.cache`, and `kept` looks for one that another thread entered."""

    def __init__(
        self,
        call: Call,
        winners: StoredWinners,
        earlier: Guess | None = None,
        keep: Callable[[Config], Config | Guess] = lambda config: config,
        kept: Callable[[], Config] = lambda: None,
    ) -> None:
        self._call, self._winners, self._earlier = call, winners, earlier
        self._keep, self._kept, self._settings = keep, kept, settings.current()
        self._configs = call.candidates()
        self.where, self.store, self.key = call.where, winners.store, winners.key(call)
        self.scope = winners.scope(call, self._configs, winners.effort(self._settings))
        self.needs_search = not call.kwargs.get("warmup")
        self._is_timed = self.scope.effort != DETERMINISTIC
        self._limits = Limits(winners.options.max_trials, winners.options.time_budget_s)
        self._errors: list[Exception] = []
        self._past_winners: dict[Candidate, bool] = {}  # with whether each is disputed

    def __str__(self) -> str:
        return call_of(self.key)

    @property
    def candidates(self) -> Collection[Candidate]:
        return self._configs

    def load(self) -> Entry:
        return self._winners.load(self._call, self.key, self._configs)

    def save(self, change: Callable[[Entry], Entry]) -> Entry:
        return self._winners.save(self.key, change)

    def stored(self, entry: Entry) -> Config | Guess | None:
        if config := self._kept() or (
            len(self._configs) == 1 and next(iter(self._configs.values()))
        ):
            return self._keep(config)
        if winner := self._winners.winner(self._call, entry, self._configs, self._settings):
            try:
                loaded_kernel(self._call, self._configs[winner])
            except Exception:
                return None  # an argument outside the key has changed what it compiles to
            return self._adopt(entry, winner, entry.trials)
        return None

    def not_tuned(self, entry: Entry) -> NotTunedError:
        if entry.winners:
            return NotTunedError(
                f"mode is frozen, and {self} was tuned with other configs, limits or effort"
            )
        return not_tuned(str(self), self.key, (other.key for other in self.store.entries()))

    def predictions(self, entry: Entry) -> list[Estimate]:
        """This key's winners come first, then those of nearby keys, then `perf_model`'s order."""
        if self._is_timed:
            self._past_winners = {c: entry.is_disputed(c) for c in entry.winners.values()}
            for precedent in self._winners.precedents(self.key):
                self._past_winners.setdefault(precedent.winner, precedent.is_disputed)
        names = {id(config): candidate for candidate, config in self._configs.items()}
        by_model = (names[id(config)] for config in self._call.by_model([*self._configs.values()]))
        order = dict.fromkeys([*self._past_winners, *by_model])
        return [Estimate(candidate, nan) for candidate in order if candidate in self._configs]

    def compile(self, estimate: Estimate) -> Guess:
        config, builder = self._configs[estimate.candidate], Builder()
        builder.submit([build := builder.plan(self._call, config)], urgent=True)
        try:
            build.finish()
            loaded_kernel(self._call, config)
        except Exception as error:
            self._errors.append(error)
            raise CandidateError(Status.COMPILE_ERROR, describe_error(error)) from None
        if self._past_winners.get(estimate.candidate):
            self._winners.warn_of_dispute(self.key)
        return Guess(config, builder)

    def failure(self, trials: list[Trial]) -> Exception:
        return _common_error(self._errors, len(trials)) or all_failed(trials)

    def compile_in_background(self, meanwhile: Guess) -> Guess:
        chosen, builder = list(self._configs), meanwhile.builder
        if self._limits != Limits():
            guide = NeighbourGuide(chosen, self._winners.precedents(self.key), self._limits)
            chosen = guide.first_candidates([], self._limits.trials or MAX_UNCLOCKED_CONFIGS)
        builds = [builder.plan(self._call, self._configs[c]) for c in chosen]
        front_end = in_background(lambda: builder.submit(builds))
        meanwhile.compiling = chosen
        meanwhile.is_compiled = lambda: not front_end.is_alive() and all(b.done() for b in builds)
        return meanwhile

    def has_compiled(self) -> bool:
        return not self._is_timed or bool(self._earlier and self._earlier.is_compiled())

    def search(self, entry: Entry, trials: Trials, journal: Journal) -> tuple[Trial, bool]:
        call, is_patient = self._call, self.scope.effort in PATIENT
        if self._earlier is None:
            call.zero_what_is_asked()
        # A config was skipped for the sake of others, which may since have gone.
        has_lost_rivals = set(working(entry.trials, entry.trials)) - self._configs.keys()
        if is_patient or self._limits.time_s or has_lost_rivals:
            for candidate in [c for c in trials if trials[c].status is Status.SKIPPED]:
                del trials[candidate]
        builder = self._earlier.builder if self._earlier else Builder()
        bench = KernelBench(call, self._configs, self._winners.options, trials, journal, builder)
        bench.waits_for_all |= is_patient
        with closing(bench), bench.memory.protected():
            try:
                if self._is_timed:
                    return self._fastest(entry, trials, bench), bench.contested
                return self._first_right(trials, bench), bench.contested
            except NoKernelError as error:
                raise _common_error(bench.errors, len(trials)) or error from error.__cause__

    def measured(self, entry: Entry, trials: Trials, took_s: float) -> Config | Guess:
        return self._adopt(entry, entry.winners[self.scope], trials, took_s)

    def _adopt(
        self, entry: Entry, winner: Candidate, trials: Trials, took_s: float | None = None
    ) -> Config | Guess:
        """This does for a winner what Triton does. `took_s` is None for a stored one."""
        tuner, config, candidates = self._call.tuner, self._configs[winner], self._configs
        if entry.is_disputed(winner):
            self._winners.warn_of_dispute(self.key)
        tuner.configs_timings = {
            candidates[c]: _quantiles_ms(t) for c, t in trials.items() if c in candidates
        }
        if took_s is not None:
            tuner.bench_time = took_s
            if pre_hook := user_hook(tuner, "pre_hook"):
                pre_hook(self._call.hook_arguments(config), reset_only=True)
        tell_listener(tuner, self._call.key(), config, took_s)
        return self._keep(config)

    def _fastest(self, entry: Entry, trials: Trials, bench: KernelBench) -> Trial:
        call, effort, earlier = self._call, self._settings.effort, self._earlier
        order = list(self._configs)
        if earlier and earlier.compiling:
            order = [c for c in order if c in earlier.compiling] or order
        # Earlier winners always go first. But slow configs are left out only if no witness is lost.
        precedents = self._winners.precedents(self.key)
        if effort == "exhaustive" or any(precedent.is_disputed for precedent in precedents):
            precedents = [replace(precedent, trials={}) for precedent in precedents]
        final = replace(FINALS["quick" if call.interpreted else effort], duel_below_us=LONG_US)
        if judge_of(call.tuner):
            final = replace(final, tie=1)
        guide = NeighbourGuide(order, precedents, self._limits, bench.verifier.disputed)
        bench.deadline = guide.deadline
        bench.trusted = [c for c in entry.winners.values() if not entry.is_disputed(c)]
        return search(guide, bench, final, trials)

    def _first_right(self, trials: Trials, bench: KernelBench) -> Trial:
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


def _quantiles_ms(trial: Trial) -> list[float]:
    """Triton lists the typical time, then the 20th and 80th percentiles."""
    if trial.status is not Status.OK:
        return [float("inf")] * 3
    fifths = quantiles(trial.samples_us * 2, n=5, method="inclusive")
    return [time_us / 1e3 for time_us in (trial.time_us, fifths[0], fifths[-1])]
