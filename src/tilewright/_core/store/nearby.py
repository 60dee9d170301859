"""Finds the entries whose keys are nearest to a new one, among all that a store has."""

import json
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright._core.store.difference import Fields, distance, doublings, fields, is_size
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import Store

MAX_LOADED = 256


@dataclass
class _Group:
    """These keys differ only in their sizes, so one array gives the distances to them all."""

    template: Fields = field(default_factory=dict)
    rows: dict[str, list[float]] = field(default_factory=dict)  # by the key's JSON
    _array: NDArray[np.float64] | None = None

    def add(self, name: str, found: Fields) -> None:
        self.template, self._array = found, None
        self.rows[name] = [doublings(found[size]) for size in _sizes(found)]

    def nearest(self, ours: Fields, count: int) -> list[tuple[float, str]]:
        if self._array is None:
            self._array = np.array([*self.rows.values()])
        sizes = _sizes(self.template)
        shared = {size: ours[size] for size in sizes if is_size(ours.get(size))}
        columns = self._array[:, [sizes.index(size) for size in shared]]
        distances = np.abs(columns - [*map(doublings, shared.values())]).sum(axis=1)
        distances += distance(ours, self.template | shared)
        names = list(self.rows)
        return [(float(distances[i]), names[i]) for i in np.argsort(distances)[:count]]


class NearbyEntries:
    """It reads every key at the start, and an entry only once that is among the nearest."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._groups: dict[Hashable, _Group] = defaultdict(_Group)
        self._loaded: OrderedDict[str, Entry] = OrderedDict()
        for key in store.stored_keys():
            self._index(key)

    def add(self, entry: Entry) -> None:
        with self._lock:
            self._keep(self._index(entry.key), entry)

    def nearest(self, key: dict[str, Any], count: int) -> list[tuple[float, Entry]]:
        """Each comes with its distance, the nearest first. The key's own entry is left out."""
        ours = fields(key)
        with self._lock:
            near = [
                pair for group in self._groups.values() for pair in group.nearest(ours, count + 1)
            ]
            others = sorted(pair for pair in near if pair[0])[:count]
            return [(gap, self._load(name)) for gap, name in others]

    def _index(self, key: dict[str, Any]) -> str:
        name, found = json.dumps(key, sort_keys=True), fields(key)
        kind = frozenset((path, None if is_size(v) else repr(v)) for path, v in found.items())
        self._groups[kind].add(name, found)
        return name

    def _load(self, name: str) -> Entry:
        return self._keep(name, self._loaded.get(name) or self._store.load(json.loads(name)))

    def _keep(self, name: str, entry: Entry) -> Entry:
        self._loaded[name] = entry
        self._loaded.move_to_end(name)
        if len(self._loaded) > MAX_LOADED:
            self._loaded.popitem(last=False)
        return entry


def _sizes(found: Fields) -> list[str]:
    return sorted(path for path, value in found.items() if is_size(value))
