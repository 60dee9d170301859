"""Candidates in the order of their predicted times."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from tilewright._core.trial import Candidate


class Estimate(NamedTuple):
    candidate: Candidate
    time_us: float
    binary: Hashable = None  # equal for candidates that differ only in run-time arguments
    tile: Hashable = None  # equal for those of which the model is wrong in much the same way


class Ranking(Sequence[Estimate]):
    """Makes an Estimate only when it is asked for: most callers stop after the first few."""

    def __init__(self, times_us: NDArray[np.float64], estimate: Callable[[int], Estimate]) -> None:
        """`estimate` takes an index into `times_us`."""
        self._order = np.argsort(times_us, kind="stable")
        self._estimate = estimate
        self._made: dict[int, Estimate] = {}

    def __len__(self) -> int:
        return len(self._order)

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
