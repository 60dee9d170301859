"""A `Memo` remembers what to run for a call that has been seen before."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

from torch import Tensor

from tilewright._gpu.probe import sms_of_stream
from tilewright._torch.tensors import guard_for

T = TypeVar("T")
Guard = Callable[[Sequence[Any]], bool]  # of a call's values

LIMIT = 16384
CROWD = 4  # with more entries than this, a key takes in the tensors' layouts too


class Memo(Generic[T]):
    """Reading a tensor's attributes one by one from Python takes a third of a torch.mm call.

    So the key holds only what is cheap, and one C++ call checks the rest of all the tensors:
    type, dtype, device, sizes, strides, requires_grad, lazy negation, autocast and inference mode.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[Guard, T, Hashable]]] = {}
        self._crowded: dict[Hashable, set[Hashable]] = {}  # each key with its longer ones
        self._count = 0

    def find(self, key: Hashable, tensors: Sequence[Any]) -> T | None:
        for accepts, value, _ in self._entries.get(key, ()):
            if accepts(tensors):
                return value
        return self.find(_with_layouts(key, tensors), tensors) if key in self._crowded else None

    def find_for_stream(self, key: Hashable, tensors: Sequence[Any]) -> tuple[Hashable, T | None]:
        """A stream with part of a card has keys of its own. Asking is too slow for every call."""
        try:
            _alignments(tensors)
        except (AttributeError, RuntimeError):  # what has no address can have no guard
            return None, None
        if key is None or not (sms := sms_of_stream(tensors[0].device)):
            return key, None
        return (key, sms), self.find((key, sms), tensors)

    def add(
        self, key: Hashable, tensors: Sequence[Any], value: T, every_stride: bool = True
    ) -> None:
        """Without `every_stride`, a slice of one token is the same call at any length."""
        if self._count >= LIMIT:
            self._entries.clear()
            self._crowded.clear()
            self._count = 0
        entries = self._entries.setdefault(key, [])
        entries.append((_guard(tensors, every_stride), value, _with_layouts(key, tensors)))
        self._count += 1
        if len(entries) > CROWD or key in self._crowded:
            for entry in self._entries.pop(key):
                self._entries.setdefault(entry[-1], []).append(entry)
                self._crowded.setdefault(key, set()).add(entry[-1])

    def forget(self, key: Hashable) -> None:
        for each in (key, *self._crowded.pop(key, ())):
            self._count -= len(self._entries.pop(each, ()))


def _guard(tensors: Sequence[Any], every_stride: bool) -> Guard:
    places = tuple(place for place, tensor in enumerate(tensors) if tensor is not None)
    groups: tuple[tuple[int, ...], ...] = (places,)
    if len({id(tensors[place]) for place in places}) < len(places):  # which one check would refuse
        groups = tuple((place,) for place in places)
    checks = [
        guard_for(*(tensors[place] for place in group), every_stride=every_stride)
        for group in groups
    ]
    return _guard_maker(tuple(_alignments(tensors)), groups)(checks)


@lru_cache(maxsize=1024)
def _guard_maker(
    alignments: tuple[int | None, ...], groups: tuple[tuple[int, ...], ...]
) -> Callable[[list[Any]], Guard]:
    """Generate a guard as one expression, so that a warm call runs no loop over the tensors."""
    absent, aligned = [], []
    for place, alignment in enumerate(alignments):
        if alignment is None:
            absent.append(f"values[{place}] is None")
        else:
            aligned.append(f"values[{place}].data_ptr() & 15 == {alignment}")
    checked = [
        f"checks[{index}]({', '.join(f'values[{place}]' for place in group)})"
        for index, group in enumerate(groups)
    ]
    tests = " and ".join([*absent, *checked, *aligned])
    maker: Callable[[list[Any]], Guard] = eval(f"lambda checks: lambda values: {tests}")
    return maker


def _with_layouts(key: Hashable, values: Sequence[Any]) -> Hashable:
    """Slices of ever longer tensors have the same number of elements, and differ in a stride."""
    return key, *[(value.shape, value.stride()) for value in values if isinstance(value, Tensor)]


def _alignments(tensors: Sequence[Any]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() & 15 for tensor in tensors]
