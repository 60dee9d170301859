"""`StoredWinners` is one kernel's part of the store: its keys, and what has won under them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from triton.runtime.autotuner import Heuristics

from tilewright._autotune.call import Call, user_hook
from tilewright._autotune.configs import Config
from tilewright._autotune.options import Options
from tilewright._autotune.stopwatch import judge_of
from tilewright._autotune.winners import Winners
from tilewright._core import settings
from tilewright._core.settings import Settings
from tilewright._core.store.entry import Entry
from tilewright._core.trial import Candidate
from tilewright._triton.source import describe, digest, source_digest, verbatim
from tilewright._tuner.keys import platform_key


class StoredWinners(Winners):
    advice = "Name outputs that may differ in scratch=[...], or pass a reference as verify="

    def __init__(self, call: Call, options: Options, config: Settings) -> None:
        tuner, name = call.tuner, call.jit.__name__
        hooked = user_hook(tuner, "pre_hook") or user_hook(tuner, "post_hook")
        persists = options.cache_results
        if persists is None:
            persists = not hooked or tuner.cache_results  # hooks expect to see the trials
        super().__init__(name, options, config, persists, call.jit)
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
        if is_shipped or settings.current().is_pinned:
            return entry.overlaid(renamed)
        return store.update(key, renamed.overlaid)

    def _identify(self, call: Call) -> dict[str, Any]:
        return {
            "op": "kernel",
            "kernel": call.jit.__name__,
            "source": digest([source_digest(call.jit), *_heuristics(call.tuner.fn)]),
            "do_bench": describe(judge_of(call.tuner)),
            "verify": describe([self.options.verify, *sorted(self.options.scratch)]),
        }

    def _renamed(
        self, old: Entry, call: Call, key: dict[str, Any], configs: Mapping[Candidate, Config]
    ) -> Entry:
        """A config that holds a function has that function's digest in its name."""
        with verbatim():
            names = dict(zip(call.candidates(configs.values()), configs, strict=False))
            before = self.scope(call.tuner.configs, names, "default").configs.split()
        digests = dict(
            zip(
                before,
                self.scope(call.tuner.configs, configs, "default").configs.split(),
                strict=True,
            )
        )
        scopes = {
            s: replace(s, configs=" ".join(digests.get(d, d) for d in s.configs.split()))
            for s in old.winners
        }
        trials = (replace(trial, candidate=names.get(c, c)) for c, trial in old.trials.items())
        winners = {scopes[s]: names.get(c, c) for s, c in old.winners.items()}
        disputed = frozenset(scopes[s] for s in old.disputed)
        return Entry(key, {trial.candidate: trial for trial in trials}, winners, disputed)


def _heuristics(kernel: Any) -> Iterable[str]:
    while isinstance(kernel, Heuristics):
        yield describe([*kernel.values.items()])
        kernel = kernel.fn
