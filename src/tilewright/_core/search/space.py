"""A `Space` is a table of proposed configs, filtered by named rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright._core.columns import Column

# A named tuple of integer knobs, but for its first field: one of the type's families().
T = TypeVar("T", bound=Any)


class _Traits:
    """In a column of families, each attribute is an array of that trait."""

    def __init__(self, families: tuple[Any, ...], numbers: NDArray[np.int64]) -> None:
        self._families, self._numbers = families, numbers

    def __getattr__(self, trait: str) -> Column:
        return _trait_by_number(self._families, trait).take(self._numbers)


@cache
def _trait_by_number(families: tuple[Any, ...], trait: str) -> Column:
    return np.array([getattr(family, trait) for family in families])


@dataclass(frozen=True)
class Table(Generic[T]):
    """A table is one array, with a row for each knob. A family is held as its number."""

    kind: type[T]
    data: NDArray[np.int64]

    @classmethod
    def of(cls, kind: type[T], configs: Iterable[T]) -> "Table[T]":
        numbers = {family: number for number, family in enumerate(kind.families())}
        rows = [(numbers[config[0]], *config[1:]) for config in configs]
        return cls(kind, np.array(rows, dtype=np.int64).reshape(-1, len(kind._fields)).T.copy())

    @cached_property
    def columns(self) -> T:
        """Every field of this config is an array."""
        columns: T = self.kind(_Traits(self.kind.families(), self.data[0]), *self.data[1:])
        return columns

    def __len__(self) -> int:
        return int(self.data.shape[1])

    def __getitem__(self, index: int) -> T:
        family, *knobs = self.data[:, index].tolist()
        config: T = self.kind(self.kind.families()[family], *knobs)
        return config

    def rows(self) -> list[T]:
        families = self.kind.families()
        return [self.kind(families[family], *knobs) for family, *knobs in self.data.T.tolist()]

    def __add__(self, other: "Table[T]") -> "Table[T]":
        return Table(self.kind, np.concatenate((self.data, other.data), axis=1))

    def where(self, keep: Column) -> "Table[T]":
        return Table(self.kind, self.data.compress(keep, axis=1))

    def matches(self, others: "Table[T]", ignoring: Sequence[str]) -> Column:
        """Say of each config whether one of the others equals it, but for some knobs."""
        knobs = [index for index, name in enumerate(self.kind._fields) if name not in ignoring]
        are_equal = self.data[knobs, :, None] == others.data[knobs, None, :]
        return are_equal.all(axis=0).any(axis=1)

    def distinct(self) -> "Table[T]":
        order = np.lexsort(self.data)  # which is stable, and much quicker than `unique` by axis
        is_first = np.diff(self.data[:, order], prepend=-1).any(axis=0)
        return Table(self.kind, self.data.take(np.sort(order[is_first]), axis=1))

    def having(self, family: object = None, **knobs: Column) -> "Table[T]":
        data = self.data.copy()
        if family:
            data[0] = self.kind.families().index(family)
        for name, value in knobs.items():
            data[self.kind._fields.index(name)] = value
        return Table(self.kind, data)

    def each(self, knob: str, choices: Sequence[Column]) -> "Table[T]":
        """Every config appears once for each distinct value that the choices give it."""
        values = np.empty((len(self), len(choices)), dtype=np.int64)
        for index, choice in enumerate(choices):
            values[:, index] = choice
        values.sort(axis=1)
        is_new = np.ones(values.shape, dtype=bool)
        is_new[:, 1:] = values[:, 1:] != values[:, :-1]
        data = self.data.take(is_new.nonzero()[0], axis=1)
        data[self.kind._fields.index(knob)] = values[is_new]
        return Table(self.kind, data)


class Space(Generic[T]):
    def __init__(self, proposals: Table[T], rules: Mapping[str, Column]) -> None:
        """`rules` says, by each rule's name, which of the proposals obey it."""
        self._proposals, self._rules = proposals, rules
        allowed = np.ones(len(proposals), dtype=bool)
        for obeyed in rules.values():
            allowed &= obeyed
        self.table = proposals.where(allowed)

    @property
    def members(self) -> tuple[T, ...]:
        return tuple(self.table.rows())

    @property
    def rejected(self) -> dict[T, str]:
        """Each comes with the name of the first rule that it breaks."""
        rejected: dict[T, str] = {}
        for name, obeyed in self._rules.items():
            for index in np.flatnonzero(~np.broadcast_to(obeyed, len(self._proposals))).tolist():
                rejected.setdefault(self._proposals[index], name)
        return rejected
