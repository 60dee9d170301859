"""Reads and writes the store for a tunable: its winner, and the searches of keys near its own."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from tilewright._core.errors import NotTunedError
from tilewright._core.search.neighbour_guide import PastSearch
from tilewright._core.search.search import Trials
from tilewright._core.settings import EFFORTS
from tilewright._core.store import editions
from tilewright._core.store.difference import UNLIKE, not_tuned
from tilewright._core.store.entry import Edition, Entry, Key, Scope, Signature
from tilewright._core.store.folder import Store, call_of
from tilewright._core.store.journal import Journal
from tilewright._core.store.nearby import NearbyEntries
from tilewright._core.trial import Candidate
from tilewright._tuner import migrate
from tilewright._tuner.tunable import Tunable

logger = logging.getLogger("tilewright")

MAX_PAST_SEARCHES = 64  # the nearest of all stored keys
# Stands for the effort of a search in which the first right candidate wins, whatever its time.
DETERMINISTIC = "deterministic"


class Definition:
    """What a process remembers of a user's kernel or function, from one key to the next."""

    def __init__(self, name: str, persists: bool, edition: Edition | None, advice: str) -> None:
        """`edition` names its code, if edits can be told. `advice` says how to end a dispute."""
        self.name, self.edition, self._advice = name, edition, advice
        self.private_store = None if persists else Store(Path(), persists=False)
        self._indices: dict[Store, NearbyEntries] = {}
        self._has_warned = False

    def nearby(self, store: Store) -> NearbyEntries:
        if store not in self._indices:
            self._indices[store] = NearbyEntries(store)
        return self._indices[store]

    def warn_of_dispute(self, key: Key) -> None:
        """Warn that a winner may be wrong: once, however many keys that affects."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: the configs' results differ and none has a majority, so the one in use may be "
                "wrong. %s",
                call_of(key),
                self._advice,
            )


class Winners:
    """The store as one tunable sees it."""

    def __init__(self, tunable: Tunable, store: Store, is_read_only: bool) -> None:
        self._tunable, self._is_read_only = tunable, is_read_only
        self._key, self._definition = tunable.key, tunable.definition
        self.store = store
        self.entry = self._read()

    def reload(self) -> None:
        self.entry = self._read()

    @property
    def path(self) -> Path | None:
        return self.store.path(self._key) if self.store.persists else None

    def journal(self) -> Journal:
        return Journal(self.path)

    def known_trials(self) -> Trials:
        """Give the entry's trials, and those of searches that died."""
        return self.entry.trials | self.journal().recover()

    def find(self, efforts: Iterable[str]) -> Candidate | None:
        """Find a stored winner that is still valid, from a search with at least such an effort."""
        space, entry = self._tunable.space, self.entry
        for effort in efforts:
            enough = (effort,) if effort == DETERMINISTIC else EFFORTS[EFFORTS.index(effort) :]
            valid = [
                (-enough.index(scope.effort), entry.trials[winner].time_us, place, winner)
                for place, (scope, winner) in enumerate(entry.winners.items())
                if scope.effort in enough
                and space.admits(winner)
                and space.is_covered_by(scope, entry)
            ]
            if valid:
                self._note_use(entry)
                return min(valid)[-1]
        return None

    def past_searches(self) -> list[PastSearch]:
        """List the searches of other keys that may predict this one's, the nearest first."""
        if self._definition:
            nearest = self._definition.nearby(self.store).nearest(self._key, MAX_PAST_SEARCHES)
        else:
            nearest = self._on_other_platforms()
        backends = self._tunable.space.scope(EFFORTS[0]).backends
        found = []
        for distance, entry in nearest:
            winners = [c for scope, c in entry.winners.items() if scope.backends == backends]
            for winner in winners[:1]:
                found.append(PastSearch(distance, winner, entry.trials, entry.is_disputed(winner)))
        return found

    def save(self, change: Callable[[Entry], Entry]) -> None:
        """Update the entry. `change` gets it as it is in the store right now."""

        def signed(latest: Entry) -> Entry:
            changed = change(latest)
            return replace(changed, signature=self._signature(changed) or changed.signature)

        self.entry = self.store.update(self._key, signed, publishes=self._tunable.space.is_whole)
        self._note_use(self.entry)
        if self._definition:
            self._definition.nearby(self.store).add(self.entry)

    def not_tuned(self, scope: Scope) -> NotTunedError:
        """Make the error that says how the nearest stored result differs from the one needed."""
        subject, key = str(self._tunable), self._key
        if self._definition and not self.store.persists:
            return NotTunedError(
                f"mode is frozen, and {subject} has no key, or results that persist"
            )
        if not self.entry.winners:
            return not_tuned(subject, key, self.store.stored_keys())
        winner = self.entry.winners.get(scope)
        if winner and not self._tunable.space.admits(winner):
            cause = f"the stored winner of {subject}, {winner}, is no longer valid"
            return NotTunedError(f"mode is frozen, and {cause}")
        if scope.configs:
            return NotTunedError(
                f"mode is frozen, and {subject} was tuned with other configs, limits or effort"
            )
        stored = [key | _as_fields(other) for other in self.entry.winners]
        return not_tuned(subject, key | _as_fields(scope), stored)

    def _read(self) -> Entry:
        entry = self.store.load(self._key)
        return migrate.updated(entry, self._tunable, self.store, self._is_read_only)

    def _note_use(self, entry: Entry) -> None:
        """Record which code has used a result, and how it is declared today."""
        if not self._definition or not self.store.persists or self._is_read_only:
            return
        if self._definition.edition:
            editions.note_use(self.store, entry, self._definition.edition)
        signature = self._signature(entry)
        if signature and signature != entry.signature and not self.store.ships(self._key):
            self.store.update(self._key, lambda latest: replace(latest, signature=signature))

    def _signature(self, entry: Entry) -> Signature | None:
        signature, space = self._tunable.signature(), self._tunable.space
        if signature is None or space.invents:
            return signature
        dropped = sorted(str(c) for c in entry.trials if not space.admits(c))
        return replace(signature, dropped=tuple(dropped))

    def _on_other_platforms(self) -> list[tuple[float, Entry]]:
        """List an op's results on other cards and builds. The same chip counts as no distance."""
        chip = {name: self._key["device"][name] for name in ("arch", "sm_count")}
        found = []
        for entry in self.store.counterparts(self._key):
            card = entry.key["device"]
            is_alike = isinstance(card, dict) and chip.items() <= card.items()
            found.append((0.0 if is_alike else UNLIKE, entry))
        return sorted(found, key=lambda pair: pair[0])


def _as_fields(scope: Scope) -> Key:
    return {"backends": ",".join(scope.backends), "effort": scope.effort}
