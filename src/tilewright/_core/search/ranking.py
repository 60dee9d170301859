"""A `Ranking` holds candidates in the order of their predicted times."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from tilewright._core.trial import Candidate


class Estimate(NamedTuple):
    candidate: Candidate
    time_us: float
    binary: Hashable = None  # equal for candidates that differ only in run-time arguments
    tile: Hashable = None  # equal for those of which the model is wrong in much the same way
    handicap: float = 1.0  # the search multiplies its times by this, for a cost that they miss


class Ranking(Sequence[Estimate]):
    """It makes an Estimate only when one is asked for: most callers stop after the first few."""

    def __init__(self, times_us: NDArray[np.float64], estimate: Callable[[int], Estimate]) -> None:
        """`estimate` takes an index into `times_us`."""
        self._times_us, self._estimate = times_us, estimate
        self._made: dict[int, Estimate] = {}

    @classmethod
    def of(cls, times_us: Mapping[Candidate, float]) -> "Ranking":
        """Each kernel of ours is taken to have a binary of its own."""
        made = [Estimate(c, us, c if c.backend == "triton" else None) for c, us in times_us.items()]
        return cls(np.array([*times_us.values()], dtype=np.float64), made.__getitem__)

    def __add__(self, other: "Ranking") -> "Ranking":
        count, times_us = len(self), np.append(self._times_us, other._times_us)
        return Ranking(
            times_us, lambda i: self._estimate(i) if i < count else other._estimate(i - count)
        )

    @cached_property
    def _order(self) -> NDArray[np.intp]:
        return np.argsort(self._times_us, kind="stable")

    def __len__(self) -> int:
        return len(self._times_us)

    @overload
    def __getitem__(self, place: int) -> Estimate: ...
    @overload
    def __getitem__(self, place: slice) -> list[Estimate]: ...
    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[one] for one in range(*place.indices(len(self)))]
        index = int(self._order[place])
        if index not in self._made:
            self._made[index] = self._estimate(index)
        return self._made[index]
