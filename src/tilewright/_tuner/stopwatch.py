"""Times the candidates of a search."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from tilewright._core.device import Device
from tilewright._core.search.search import FINALS, Final
from tilewright._core.trial import Candidate, Trial
from tilewright._gpu.timer import GpuTimer, HostTimer, Run, timer_for

LONG_US = 200  # beside this, what a crowded race adds to a sample is too little to matter


class Stopwatch:
    """Times each candidate with our own timer."""

    def __init__(self, device: Device, where: torch.device, reset: Run | None) -> None:
        """`reset` comes before every sample, and is not timed."""
        self._device, self._where, self._reset = device, where, reset
        self._runs: dict[Candidate, Run] = {}

    @cached_property
    def timer(self) -> GpuTimer | HostTimer:
        return timer_for(self._device, self._where)

    @property
    def times_the_gpu(self) -> bool:
        """Whether two candidates that launch the same binary in the same way must tie."""
        return True

    def warm_up(self) -> None:
        self.timer.sample([lambda: None], rounds=1)

    def add(self, candidate: Candidate, run: Run, known: Trial | None) -> tuple[float, ...]:
        """Enter a candidate and take its first sample, unless its time is `known` from before."""
        self._runs[candidate] = run
        if known:
            return ()
        return tuple(self.sample([candidate], rounds=1)[0])

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        runs = [self._runs[candidate] for candidate in candidates]
        return self.timer.sample(runs, rounds, before=self._reset)

    def final(self, effort: str) -> Final:
        """Give the terms of the search's last race."""
        return replace(self._terms(effort), duel_below_us=LONG_US)

    def _terms(self, effort: str) -> Final:
        # The interpreter's times mean nothing, so it spends as little as it can on them.
        return FINALS["quick" if self._device.interpreted else effort]
