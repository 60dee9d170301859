"""A `KernelMiss` is a call of a user's kernel whose key is not in `.cache`."""

from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import quantiles
from typing import Any

from tilewright._autotune import recorded_call
from tilewright._autotune.bench import KernelBench
from tilewright._autotune.builds import Builder, loaded_kernel
from tilewright._autotune.call import Call, user_hook
from tilewright._autotune.config_miss import ConfigMiss
from tilewright._autotune.configs import Config
from tilewright._autotune.stopwatch import judge_of
from tilewright._autotune.stored_winners import StoredWinners
from tilewright._core import settings
from tilewright._core.counts import COUNTS
from tilewright._core.search.neighbour_guide import NeighbourGuide
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Trials
from tilewright._core.search.stragglers import likeliest_first
from tilewright._core.store.entry import Entry
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._torch.switches import is_deterministic
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import in_background, start_hashing_triton, tell_listener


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
    is_miss: bool = False

    def use(self) -> Config:
        COUNTS.misses += self.is_miss
        return self.config

    def holds(self) -> bool:
        return self.conditions == _conditions() and not self.is_compiled()


class KernelMiss(ConfigMiss[Config | Guess]):
    """`keep` enters a winner in `.cache`, and `kept` looks for one that another thread entered."""

    _winners: StoredWinners

    def __init__(
        self,
        call: Call,
        winners: StoredWinners,
        earlier: Guess | None = None,
        keep: Callable[[Config], Config | Guess] = lambda config: config,
        kept: Callable[[], Config] = lambda: None,
    ) -> None:
        super().__init__(winners, winners.key(call), call.tuner.configs, call.candidates())
        self._call, self._earlier, self._keep, self._kept = call, earlier, keep, kept
        self.where, self.needs_search = call.where, not call.kwargs.get("warmup")
        if not call.interpreted:
            start_hashing_triton()  # a rank that waits for another's search needs it next

    def load(self) -> Entry:
        return self._winners.load(self._call, self.key, self._configs)

    def stored(self, entry: Entry) -> Config | Guess | None:
        if config := self._kept() or (
            len(self._configs) == 1 and next(iter(self._configs.values()))
        ):
            return self._keep(config)
        if winner := self._stored_winner(entry):
            try:
                loaded_kernel(self._call, self._configs[winner])
            except Exception:
                return None  # an argument outside the key has changed what it compiles to
            return self._adopt(entry, winner, entry.trials)
        return None

    def first_configs(self) -> list[Config]:
        """Resolving the miss would start by compiling these, in this order."""
        if winner := self._stored_winner(self.store.load(self.key)):
            return [self._configs[winner]]
        batch = NeighbourGuide(list(self._configs), self._precedents(), self._limits).propose({})
        return [self._configs[candidate] for candidate in likeliest_first(batch)]

    def stand_in(self, entry: Entry) -> Guess:
        return replace(super().stand_in(entry), is_miss=True)

    def workload_entry(self) -> dict[str, Any]:
        return recorded_call.workload_entry(self._call)

    def compile(self, estimate: Estimate) -> Guess:
        config, builder = self._configs[estimate.candidate], Builder()
        builder.submit([build := builder.plan(self._call, config)], urgent=True)
        try:
            build.finish()
            loaded_kernel(self._call, config, build)
        except Exception as error:
            self._errors.append(error)
            raise CandidateError(Status.COMPILE_ERROR, describe_error(error)) from None
        self._warn_if_disputed(estimate.candidate)
        return Guess(config, builder)

    def compile_in_background(self, meanwhile: Guess) -> Guess:
        chosen, builder = self._worth_compiling(), meanwhile.builder
        builds = [builder.plan(self._call, self._configs[c]) for c in chosen]
        front_end = in_background(lambda: builder.submit(builds))
        meanwhile.compiling = chosen
        meanwhile.is_compiled = lambda: not front_end.is_alive() and all(b.done() for b in builds)
        return meanwhile

    def has_compiled(self) -> bool:
        return not self._is_timed or bool(self._earlier and self._earlier.is_compiled())

    def search(self, entry: Entry, trials: Trials, journal: Journal) -> tuple[Trial, bool]:
        call, earlier = self._call, self._earlier
        if earlier is None:
            call.zero_what_is_asked()
        builder = earlier.builder if earlier else Builder()
        bench = KernelBench(call, self._configs, self._winners.options, trials, journal, builder)
        final = self._final(call.interpreted)
        if judge_of(call.tuner):
            final = replace(final, tie=1)
        with closing(bench), bench.memory.protected():
            return self._search(entry, trials, bench, final, earlier.compiling if earlier else ())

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

    def _by_model(self) -> Iterable[Candidate]:
        names = {id(config): candidate for candidate, config in self._configs.items()}
        return (names[id(config)] for config in self._call.by_model([*self._configs.values()]))


def _quantiles_ms(trial: Trial) -> list[float]:
    """Triton lists the typical time, then the 20th and 80th percentiles."""
    if trial.status is not Status.OK:
        return [float("inf")] * 3
    fifths = quantiles(trial.samples_us * 2, n=5, method="inclusive")
    return [time_us / 1e3 for time_us in (trial.time_us, fifths[0], fifths[-1])]
