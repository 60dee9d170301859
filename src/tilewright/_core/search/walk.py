"""Guides a search that starts from one config, and moves to a faster neighbour while it can."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from tilewright._core.search.neighbour_guide import Limits
from tilewright._core.search.search import scores, working
from tilewright._core.trial import Candidate, Trial

# Another config must beat the start by this much, which is more than the timer's noise.
MARGIN = 1.02
# A new leader's neighbours are compiled only if it beats the last leader by this much.
STEP_GAIN = 1.01
DETOUR_LOSS = 1.15  # the most that a runner-up may trail by


class Walk:
    """Proposes the start, and then the moves from each leader in turn."""

    def __init__(
        self,
        start: Candidate,
        moves: Callable[[Trial], Sequence[Candidate]],
        limits: Limits,
        detours: int = 0,
        is_elsewhere: Callable[[Candidate], bool] = lambda _: True,
    ) -> None:
        """`moves` gets a timed config, so it can go by its time and its registers.

        Where no move gains, the walk goes on from a runner-up, at most `detours` times. That must
        be one that `is_elsewhere`, or its moves would be much the same as the leader's.
        """
        self.handicaps = {start: 1.0}
        self._start, self._moves, self._limits, self._detours = start, moves, limits, detours
        self._is_elsewhere = is_elsewhere
        self._deadline = time.perf_counter() + (limits.time_s or math.inf)
        self._visited: set[Candidate] = set()  # whose moves have been proposed

    @property
    def order(self) -> list[Candidate]:
        return list(self.handicaps)

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        if self._start not in trials:
            return [self._start]
        while time.perf_counter() < self._deadline and (place := self._next_place(trials)):
            self._visited.add(place)
            new = [c for c in dict.fromkeys(self._moves(trials[place])) if c not in self.handicaps]
            if self._limits.trials:
                new = new[: self._limits.trials - len(self.handicaps)]
            self.handicaps.update(dict.fromkeys(new, MARGIN))
            untried = [c for c in new if c not in trials]
            if untried:
                return untried
        return []

    def _next_place(self, trials: Mapping[Candidate, Trial]) -> Candidate | None:
        times_us = scores(working(self.order, trials), trials, self.handicaps)
        if self._start not in times_us:  # so there is nothing to check the others against
            return None
        unvisited = [c for c in times_us if c not in self._visited]
        if not unvisited:
            return None
        fastest = min(unvisited, key=times_us.__getitem__)
        best_us = min((times_us[c] for c in self._visited if c in times_us), default=math.inf)
        if STEP_GAIN * times_us[fastest] <= best_us:
            return fastest
        close = [c for c in unvisited if times_us[c] <= DETOUR_LOSS * best_us]
        detours = list(filter(self._is_elsewhere, close))
        if not (self._detours and detours):
            return None
        self._detours -= 1
        return min(detours, key=times_us.__getitem__)
