"""A `Gain` is what one problem of a recorded program saves against PyTorch."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tilewright._cases.posed import Posed
from tilewright._core import settings
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import UNREADABLE, card_name
from tilewright._workloads.items import Item
from tilewright.ops._framework.registry import OPS, problem_of


@dataclass(frozen=True)
class Gain:
    problem: str
    layers: list[str]
    calls: int
    time_us: float | None  # of one call; None if it has not been tuned
    torch_us: float | None  # None if PyTorch has no such call, or did not race

    @property
    def saved_us(self) -> float | None:
        if self.time_us is None or self.torch_us is None:
            return None
        return self.calls * (self.torch_us - self.time_us)

    @property
    def layer_patterns(self) -> list[str]:
        """Layers whose names differ only in their numbers get one line."""
        alike = defaultdict(list)
        for name in self.layers:
            alike[re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", name)].append(name)
        return [f"{p} ({len(names)})" if names[1:] else names[0] for p, names in alike.items()]


@dataclass(frozen=True)
class Gains:
    card: str
    rows: list[Gain]  # the largest saving first

    @property
    def saved_us(self) -> float:
        return sum(row.saved_us or 0 for row in self.rows)

    @property
    def torch_us(self) -> float:
        """This is PyTorch's time for the same calls."""
        return sum(r.calls * (r.torch_us or 0) for r in self.rows if r.saved_us is not None)

    def to_json(self) -> dict[str, Any]:
        rows = [vars(row) | {"saved_us": row.saved_us} for row in self.rows]
        totals = {"saved_us": self.saved_us, "torch_us": self.torch_us}
        return {"device": self.card, **totals, "problems": rows}


def gains(recorded: Iterable[tuple[Item, int, list[str]]], entries: Iterable[Entry]) -> list[Gains]:
    """There is one for each card and build that has a result for the program."""
    calls, layers = Counter[Any](), defaultdict[Any, dict[str, None]](dict)
    for item, count, names in recorded:
        if isinstance(item, Posed):  # a user's kernel has no rival in PyTorch
            use = (item.posed, item.asked.get("backends") and _backends(item))
            calls[use] += count
            layers[use] |= dict.fromkeys(names)
    found, wanted = defaultdict[str, dict[Any, Entry]](dict), {problem for problem, _ in calls}
    for problem, entry in _of_ops(entries):
        if problem in wanted:
            triton = str(entry.key.get("triton")).partition("+")[0]
            card = f"{card_name(entry.key)}, Triton {triton}, torch {entry.key.get('torch')}"
            found[card][problem] = entry
    tables = []
    for card, stored in sorted(found.items()) or [("", {})]:
        rows = [_gain(use, [*layers[use]], n, stored.get(use[0])) for use, n in calls.items()]
        rows.sort(key=lambda row: (row.saved_us is None, -(row.saved_us or 0), -row.calls))
        tables.append(Gains(card, rows))
    return tables


def _backends(item: Posed) -> tuple[str, ...]:
    with settings.settings(**item.asked):
        return settings.current().backends


def _of_ops(entries: Iterable[Entry]) -> Iterator[tuple[Any, Entry]]:
    for entry in entries:
        with suppress(*UNREADABLE):
            if entry.winners and entry.key["source"] == OPS[entry.key["op"]].version:
                yield problem_of(entry.key["op"], entry.key["problem"]), entry


def _gain(use: Any, layers: list[str], calls: int, entry: Entry | None) -> Gain:
    """If the program asked for certain backends, only their winner would have run."""
    (problem, backends), entry = use, entry or Entry({})
    winners = (c for scope, c in entry.winners.items() if backends in (None, scope.backends))
    time_us = min((entry.trials[winner].time_us for winner in winners), default=None)
    return Gain(str(problem), layers, calls, time_us, entry.torch_us)
