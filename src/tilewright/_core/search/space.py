"""A `Space` is a table of proposed configs, filtered by named rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright._core.columns import Column

# A named tuple of integer knobs, but for its first field: one of the type's families().
T = TypeVar("T", bound=Any)


class _Families:
    """A column of families. Each attribute or answer is a column of the families' own."""

    def __init__(self, families: tuple[Any, ...], numbers: NDArray[np.int64]) -> None:
        self._families, self._numbers = families, numbers

    def map(self, function: Callable[[Any], Any]) -> "_Families":
        """Put another object in each family's place."""
        return _Families(tuple(function(family) for family in self._families), self._numbers)

    def __getattr__(self, name: str) -> Any:
        if not callable(getattr(self._families[0], name)):
            return _values(self._families, name).take(self._numbers)
        return partial(self._ask, name)

    @cached_property
    def _present(self) -> tuple[int, ...]:
        return tuple(np.bincount(self._numbers).nonzero()[0].tolist()) or (0,)

    def _ask(self, name: str, *args: Any) -> Any:
        """Ask each family that is here, for all the configs, and keep its answers for its own."""
        (first, _), *others = _answerers(self._families, self._present, name)
        answer = first(*args)
        for method, is_its in others:
            answer = _merged(is_its.take(self._numbers), method(*args), answer)
        return np.full(len(self._numbers), answer) if np.isscalar(answer) else answer


@cache
def _values(families: tuple[Any, ...], name: str) -> Column:
    return np.array([getattr(family, name) for family in families])


@cache
def _answerers(families: tuple[Any, ...], present: tuple[int, ...], name: str) -> list[Any]:
    """List the distinct methods of a name, each with a mask of the families that have it."""
    functions = [getattr(type(family), name) for family in families]
    bound = {functions[number]: getattr(families[number], name) for number in present}
    return [
        (method, np.array([other is function for other in functions]))
        for function, method in bound.items()
    ]


def _merged(is_ours: Column, ours: Any, others: Any) -> Any:
    """Choose between two answers. In a dict of rules, one that a family lacks is obeyed."""
    if isinstance(ours, tuple):  # with named fields
        return type(ours)(*map(partial(np.where, is_ours), ours, others))
    if not isinstance(ours, dict):
        return np.where(is_ours, ours, others)
    names = others | ours
    return {name: np.where(is_ours, ours.get(name, True), others.get(name, True)) for name in names}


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
        columns: T = self.kind(_Families(self.kind.families(), self.data[0]), *self.data[1:])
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

    def of_family(self, family: object) -> "Table[T]":
        return self.where(self.data[0] == self.kind.families().index(family))

    def without(self, *families: object) -> "Table[T]":
        numbers = [self.kind.families().index(family) for family in families]
        return self.where(~np.isin(self.data[0], numbers))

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
