"""`Winners` is the part of the store that belongs to one kernel or function of a user's."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tilewright._autotune.configs import Config, knobs_of
from tilewright._autotune.options import Options
from tilewright._core.search.neighbour_guide import Precedent
from tilewright._core.settings import EFFORTS, Settings
from tilewright._core.store import editions
from tilewright._core.store.bundle import open_store
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store, call_of
from tilewright._core.store.nearby import NearbyEntries
from tilewright._core.trial import Candidate
from tilewright._torch.switches import is_deterministic
from tilewright._triton.source import describe, digest, edition_of

logger = logging.getLogger("tilewright")

MAX_PRECEDENTS = 64  # the nearest of all stored keys
# Stands for the effort of a search in which the first right config wins, whatever its time.
DETERMINISTIC = "deterministic"


class Winners:
    advice = "Return only the tensors that must agree, or pass a reference as verify="

    def __init__(
        self, name: str, options: Options, config: Settings, persists: bool, definition: Any
    ) -> None:
        """`definition` is the kernel or function whose edits put results out of date, if any."""
        self.store = open_store(config, name) if persists else Store(config.store, persists=False)
        self.options, self._has_warned = options, False
        follows_edits = definition is not None and persists and not config.is_pinned
        self._edition = edition_of(definition) if follows_edits else None

    def scope(
        self, listed: Sequence[Config], candidates: Iterable[Candidate], effort: str
    ) -> Scope:
        """Of its two digests, the first is the same whatever a pruner leaves of the `listed`."""
        limits = (self.options.max_trials, self.options.time_budget_s)
        texts = (describe([*knobs_of(config).items()]) for config in listed)
        digests = digest([*sorted(texts), str(limits)]), digest(sorted(map(str, candidates)))
        if effort == DETERMINISTIC:  # the order decides
            digests = (digest([digests[0], *map(str, candidates)]),) * 2
        return Scope(("triton",), effort, " ".join(digests))

    def effort(self, config: Settings) -> str:
        return DETERMINISTIC if is_deterministic() else config.effort

    def winner(
        self,
        listed: Sequence[Config],
        entry: Entry,
        candidates: Mapping[Candidate, Config],
        config: Settings,
    ) -> Candidate | None:
        """In a pinned mode a timed winner is as fixed as the first right config is."""
        efforts = [*[config.effort] * config.is_pinned, self.effort(config)]
        scopes = (self.scope(listed, candidates, effort) for effort in dict.fromkeys(efforts))
        found = next(filter(None, (self._winner(entry, s, candidates) for s in scopes)), None)
        if found and self._edition:
            editions.note_use(self.store, entry, self._edition)
        return found

    def warn_of_dispute(self, key: dict[str, Any]) -> None:
        """The warning comes once for a kernel, however many keys it affects."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: the configs' results differ and none has a majority, so the one in use may be "
                "wrong. %s",
                call_of(key),
                self.advice,
            )

    def save(self, key: dict[str, Any], change: Callable[[Entry], Entry]) -> Entry:
        used = Entry(key, editions=frozenset(filter(None, [self._edition])))
        if self._remembers:
            entry = self.store.update(key, lambda stored: change(used.overlaid(stored)))
        else:
            entry = change(used)
        if self._edition:
            editions.note_use(self.store, entry, self._edition)
        self._nearby.add(entry)
        return entry

    def precedents(self, key: dict[str, Any]) -> list[Precedent]:
        """The nearest come first. Other cards, builds and source versions count as far off."""
        return [
            Precedent(distance, winner, entry.trials, entry.is_disputed(winner))
            for distance, entry in self._nearby.nearest(key, MAX_PRECEDENTS)
            for winner in list(entry.winners.values())[:1]
        ]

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

    @property
    def _remembers(self) -> bool:
        """Otherwise `.cache` is the only memory, and clearing it has the kernel tuned again."""
        return self.store.persists or bool(self.options.bucket)

    @cached_property
    def _nearby(self) -> NearbyEntries:
        return NearbyEntries(self.store)
