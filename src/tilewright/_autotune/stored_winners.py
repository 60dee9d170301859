"""`StoredWinners` is one kernel's part of the store: its keys, and what has won under them."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from triton.runtime.autotuner import Heuristics

from tilewright._autotune.call import Call, Config, user_hook
from tilewright._autotune.options import Options
from tilewright._autotune.stopwatch import judge_of
from tilewright._core import settings
from tilewright._core.search.neighbour_guide import Precedent
from tilewright._core.settings import EFFORTS, Settings
from tilewright._core.store import difference
from tilewright._core.store.bundle import open_store
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store, call_of
from tilewright._core.trial import Candidate
from tilewright._torch.switches import is_deterministic
from tilewright._triton.source import describe, source_digest, verbatim
from tilewright._tuner.keys import platform_key

logger = logging.getLogger("tilewright")

# A new key is compared with this many earlier ones, however many there are.
MAX_PRECEDENTS = 256
# Stands for the effort of a search in which the first right config wins, whatever its time.
DETERMINISTIC = "deterministic"


class StoredWinners:
    def __init__(self, call: Call, options: Options, config: Settings) -> None:
        tuner, name = call.tuner, call.jit.__name__
        hooked = user_hook(tuner, "pre_hook") or user_hook(tuner, "post_hook")
        persists = options.cache_results
        if persists is None:
            persists = not hooked or tuner.cache_results  # hooks expect to see the trials
        self.store = open_store(config, name) if persists else Store(config.store, persists=False)
        self.options, self._has_warned = options, False
        self._identity = self._identify(call)
        with verbatim():
            self._verbatim_identity = self._identify(call)

    def key(self, call: Call) -> dict[str, Any]:
        names = [name for name in call.tuner.keys if name in call.named]
        values = zip(names, call.key(), strict=False)
        return {
            **self._identity,
            "arguments": {n: describe(self.options.bucketed(n, value)) for n, value in values},
            "dtypes": {n: str(arg.dtype) for n, arg in call.named.items() if hasattr(arg, "dtype")},
            **platform_key(call.device),
        }

    def scope(self, call: Call, candidates: Iterable[Candidate], effort: str) -> Scope:
        """Of its two digests, the first is the same whatever the pruner does."""
        limits = (self.options.max_trials, self.options.time_budget_s)
        listed = (describe([*config.all_kwargs().items()]) for config in call.tuner.configs)
        digests = _digest([*sorted(listed), str(limits)]), _digest(sorted(map(str, candidates)))
        if effort == DETERMINISTIC:  # the order decides
            digests = (_digest([digests[0], *map(str, candidates)]),) * 2
        return Scope(("triton",), effort, " ".join(digests))

    def load(self, call: Call, key: dict[str, Any], configs: Mapping[Candidate, Config]) -> Entry:
        """An older result is found under its verbatim key, and copied to today's."""
        if not self._remembers:
            return Entry(key)
        store, entry = self.store, self.store.load(key)
        with verbatim():
            old_key = self.key(call) | self._verbatim_identity
        is_shipped = store.ships(old_key) and not store.ships(key)  # a bundle overrules the folder
        if (entry.winners and not is_shipped) or not (old := store.load(old_key)).winners:
            return entry
        renamed = self._renamed(old, call, key, configs)
        if is_shipped or settings.current().mode == "frozen":
            return entry.overlaid(renamed)
        return store.update(key, renamed.overlaid)

    def effort(self, config: Settings) -> str:
        return DETERMINISTIC if is_deterministic() else config.effort

    def winner(
        self, call: Call, entry: Entry, candidates: Mapping[Candidate, Config], config: Settings
    ) -> Candidate | None:
        """In `frozen` mode a timed winner is as fixed as the first right config is."""
        efforts = [*[config.effort] * (config.mode == "frozen"), self.effort(config)]
        scopes = (self.scope(call, candidates, effort) for effort in dict.fromkeys(efforts))
        return next(filter(None, (self._winner(entry, s, candidates) for s in scopes)), None)

    def warn_of_dispute(self, key: dict[str, Any]) -> None:
        """The warning comes once in a process, however many keys it affects."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: the configs' results differ and none has a majority, so the one in use may be "
                "wrong. Name outputs that may differ in scratch=[...], or pass a reference as "
                "verify=",
                call_of(key),
            )

    def _winner(
        self, entry: Entry, scope: Scope, candidates: Mapping[Candidate, Config]
    ) -> Candidate | None:
        """Its search was at least as thorough. A bucket's sizes share one, if the pruner agrees."""
        efforts = (scope.effort,) if scope.effort == DETERMINISTIC else EFFORTS
        enough = efforts[efforts.index(scope.effort) :]
        wanted = scope.configs.split()[0] if self.options.bucket else scope.configs
        scopes = (s for s in entry.winners if s.effort in enough and s.configs.startswith(wanted))
        fitting = (entry.winners[s] for s in scopes if entry.winners[s] in candidates)
        return min(fitting, key=lambda candidate: entry.trials[candidate].time_us, default=None)

    def save(self, key: dict[str, Any], change: Any) -> Entry:
        entry = self.store.update(key, change) if self._remembers else change(Entry(key))
        self._history.append((difference.fields(key), entry))
        return entry

    def precedents(self, key: dict[str, Any]) -> list[Precedent]:
        """The nearest come first. Other cards, builds and source versions count as far off."""
        ours = difference.fields(key)
        found = [
            Precedent(distance, winner, entry.trials, entry.is_disputed(winner))
            for theirs, entry in list(self._history)
            if (distance := difference.distance(ours, theirs))
            for winner in list(entry.winners.values())[:1]
        ]
        return sorted(found, key=lambda precedent: precedent.distance)

    def _identify(self, call: Call) -> dict[str, Any]:
        return {
            "op": "kernel",
            "kernel": call.jit.__name__,
            "source": _digest([source_digest(call.jit), *_heuristics(call.tuner.fn)]),
            "do_bench": describe(judge_of(call.tuner)),
            "verify": describe([self.options.verify, *sorted(self.options.scratch)]),
        }

    def _renamed(
        self, old: Entry, call: Call, key: dict[str, Any], configs: Mapping[Candidate, Config]
    ) -> Entry:
        """A config that holds a function has that function's digest in its name."""
        with verbatim():
            names = dict(zip(call.candidates(configs.values()), configs, strict=False))
            before = self.scope(call, names, "default").configs.split()
        digests = dict(
            zip(before, self.scope(call, configs, "default").configs.split(), strict=True)
        )
        scopes = {
            s: replace(s, configs=" ".join(digests.get(d, d) for d in s.configs.split()))
            for s in old.winners
        }
        trials = (replace(trial, candidate=names.get(c, c)) for c, trial in old.trials.items())
        winners = {scopes[s]: names.get(c, c) for s, c in old.winners.items()}
        disputed = frozenset(scopes[s] for s in old.disputed)
        return Entry(key, {trial.candidate: trial for trial in trials}, winners, disputed)

    @property
    def _remembers(self) -> bool:
        """Otherwise `.cache` is the only memory, and clearing it has the kernel tuned again."""
        return self.store.persists or bool(self.options.bucket)

    @cached_property
    def _history(self) -> deque[tuple[difference.Fields, Entry]]:
        stored = self.store.entries(MAX_PRECEDENTS)
        return deque(((difference.fields(r.key), r) for r in stored), MAX_PRECEDENTS)


def _heuristics(kernel: Any) -> Iterable[str]:
    while isinstance(kernel, Heuristics):
        yield describe([*kernel.values.items()])
        kernel = kernel.fn


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
