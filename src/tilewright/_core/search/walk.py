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


class Walk:
    """Proposes the start, and then the moves from each leader in turn."""

    def __init__(
        self, start: Candidate, moves: Callable[[Trial], Sequence[Candidate]], limits: Limits
    ) -> None:
        """`moves` gets a timed config, so it can go by its time and its registers."""
        self.handicaps = {start: 1.0}
        self._start, self._moves, self._limits = start, moves, limits
        self._deadline = time.perf_counter() + (limits.time_s or math.inf)
        self._leader: Candidate | None = None  # whose moves were the last to be proposed

    @property
    def order(self) -> list[Candidate]:
        return list(self.handicaps)

    def propose(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        if self._start not in trials:
            return [self._start]
        while time.perf_counter() < self._deadline and (leader := self._new_leader(trials)):
            self._leader = leader
            new = [c for c in dict.fromkeys(self._moves(trials[leader])) if c not in self.handicaps]
            if self._limits.trials:
                new = new[: self._limits.trials - len(self.handicaps)]
            self.handicaps.update(dict.fromkeys(new, MARGIN))
            untried = [c for c in new if c not in trials]
            if untried:
                return untried
        return []

    def _new_leader(self, trials: Mapping[Candidate, Trial]) -> Candidate | None:
        times_us = scores(working(self.order, trials), trials, self.handicaps)
        if self._start not in times_us:  # so there is nothing to check the others against
            return None
        fastest = min(times_us, key=times_us.__getitem__)
        if self._leader in times_us and times_us[self._leader] < STEP_GAIN * times_us[fastest]:
            return None
        return fastest
