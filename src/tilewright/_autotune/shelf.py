"""One kernel's part of the store: its keys, its winners and its precedents."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from triton.runtime.autotuner import Heuristics

from tilewright._autotune.call import Call, Config, user_hook
from tilewright._autotune.options import Options
from tilewright._autotune.stopwatch import judge_of
from tilewright._core import difference
from tilewright._core.bundle import open_store
from tilewright._core.neighbour_guide import Precedent
from tilewright._core.record import Record, Scope
from tilewright._core.settings import EFFORTS, Settings
from tilewright._core.store import Store, call_of
from tilewright._core.trial import Candidate
from tilewright._torch.switches import is_deterministic
from tilewright._triton.source import describe, source_digest
from tilewright._tuner.choose import platform_key

logger = logging.getLogger("tilewright")

# A new key is compared with this many earlier ones, however many there are.
MAX_PRECEDENTS = 256
# Stands for the effort of a search in which the first right config wins, whatever its time.
DETERMINISTIC = "deterministic"


class Shelf:
    def __init__(self, call: Call, options: Options, config: Settings) -> None:
        tuner, name = call.tuner, call.jit.__name__
        hooked = user_hook(tuner, "pre_hook") or user_hook(tuner, "post_hook")
        persists = options.cache_results
        if persists is None:
            persists = not hooked or tuner.cache_results  # hooks expect to see the trials
        self.store = open_store(config, name) if persists else Store(config.store, persists=False)
        self._options, self._has_warned = options, False
        self._identity = {
            "op": "kernel",
            "kernel": name,
            "source": _digest([source_digest(call.jit), *_heuristics(tuner.fn)]),
            "do_bench": describe(judge_of(tuner)),
            "verify": describe([options.verify, *sorted(options.scratch)]),
        }

    def key(self, call: Call) -> dict[str, Any]:
        names = [name for name in call.tuner.keys if name in call.named]
        values = zip(names, call.key(), strict=False)
        return {
            **self._identity,
            "arguments": {n: describe(self._options.bucketed(n, value)) for n, value in values},
            "dtypes": {n: str(arg.dtype) for n, arg in call.named.items() if hasattr(arg, "dtype")},
            **platform_key(call.device),
        }

    def scope(self, call: Call, offer: Iterable[Candidate], effort: str) -> Scope:
        """Of its two digests, the first is the same whatever the pruner does."""
        limits = (self._options.max_trials, self._options.time_budget_s)
        listed = (describe([*config.all_kwargs().items()]) for config in call.tuner.configs)
        digests = _digest([*sorted(listed), str(limits)]), _digest(sorted(map(str, offer)))
        if effort == DETERMINISTIC:  # the order decides
            digests = (_digest([digests[0], *map(str, offer)]),) * 2
        return Scope(("triton",), effort, " ".join(digests))

    def load(self, key: dict[str, Any]) -> Record:
        return self.store.load(key) if self._remembers else Record(key)

    def effort(self, config: Settings) -> str:
        return DETERMINISTIC if is_deterministic() else config.effort

    def winner(
        self, call: Call, record: Record, offer: Mapping[Candidate, Config], config: Settings
    ) -> Candidate | None:
        """In `frozen` mode a timed winner is as fixed as the first right config is."""
        efforts = [*[config.effort] * (config.mode == "frozen"), self.effort(config)]
        scopes = (self.scope(call, offer, effort) for effort in dict.fromkeys(efforts))
        return next(filter(None, (self._winner(record, s, offer) for s in scopes)), None)

    def warn_of_dispute(self, key: dict[str, Any]) -> None:
        """Once in a process, however many keys it affects."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: the configs' results differ and none has a majority, so the one in use may be "
                "wrong. Name outputs that may differ in scratch=[...], or pass a reference as "
                "verify=",
                call_of(key),
            )

    def _winner(
        self, record: Record, scope: Scope, offer: Mapping[Candidate, Config]
    ) -> Candidate | None:
        """Of a search at least as thorough. A bucket's sizes share one, if the pruner lets them."""
        efforts = (scope.effort,) if scope.effort == DETERMINISTIC else EFFORTS
        enough = efforts[efforts.index(scope.effort) :]
        wanted = scope.offer.split()[0] if self._options.bucket else scope.offer
        fitting = (
            candidate
            for stored, candidate in record.winners.items()
            if stored.effort in enough and stored.offer.startswith(wanted) and candidate in offer
        )
        return min(fitting, key=lambda candidate: record.trials[candidate].time_us, default=None)

    def save(self, key: dict[str, Any], change: Any) -> Record:
        record = self.store.update(key, change) if self._remembers else change(Record(key))
        self._history.append((difference.fields(key), record))
        return record

    def precedents(self, key: dict[str, Any]) -> list[Precedent]:
        """Nearest first. Other cards, builds and versions of the source count, as far-off ones."""
        ours = difference.fields(key)
        found = [
            Precedent(distance, winner, record.trials, record.is_disputed(winner))
            for theirs, record in list(self._history)
            if (distance := difference.distance(ours, theirs))
            for winner in list(record.winners.values())[:1]
        ]
        return sorted(found, key=lambda precedent: precedent.distance)

    @property
    def _remembers(self) -> bool:
        """Otherwise `.cache` is the only memory, and clearing it has the kernel tuned again."""
        return self.store.persists or bool(self._options.bucket)

    @cached_property
    def _history(self) -> deque[tuple[difference.Fields, Record]]:
        stored = self.store.records(MAX_PRECEDENTS)
        return deque(((difference.fields(r.key), r) for r in stored), MAX_PRECEDENTS)


def _heuristics(kernel: Any) -> Iterable[str]:
    while isinstance(kernel, Heuristics):
        yield describe([*kernel.values.items()])
        kernel = kernel.fn


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
