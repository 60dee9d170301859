"""Takes samples of rival calls, in turns."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from tilewright._core.device import MIB, Device
from tilewright._gpu.capacity import free_bytes
from tilewright._torch.cuda import sleep

Run = Callable[[], Any]
Piece = Callable[[], AbstractContextManager[None]]  # what it encloses is timed
RunInPieces = Callable[[Piece], Any]

MAX_FLUSH_BYTES = 192 * MIB
# A GPU left alone for this long may have lowered its clocks.
IDLE_S = 0.1
WARM_UP_FLUSHES = 100
FIRST_LEAD_CLOCKS = 500_000
LONG_LEAD_CLOCKS = 8_000_000
LAST_LEAD_CLOCKS = 64_000_000
MAX_TAKES = 3
SHORTEST_US = 0.001  # a stored time must be positive


class GpuTimer:
    """Puts CUDA events around single launches, each from a cold L2.

    The order is shuffled in every round, since a short kernel's samples alternate by 0.7 us with
    their place in the queue: in a fixed order, one of two rivals would get all the slow ones.
    The GPU is kept behind the host, and a sample counts only if the GPU had not reached its
    first event when its last was queued: so it holds no host time.
    """

    def __init__(
        self, device: Device, where: torch.device, max_flush_bytes: float = MAX_FLUSH_BYTES
    ) -> None:
        self.rest_us = 0.0  # idle time before each sample, which keeps a long race from throttling
        self._clock_mhz = device.clock_mhz
        flush_bytes = int(min(2 * device.l2_bytes, max_flush_bytes))
        self._filler = torch.zeros(
            flush_bytes // 4 // 4096, 4096, dtype=torch.float32, device=where
        )
        self._sink = self._filler.new_empty(len(self._filler))
        self._where = where
        self._random = random.Random(0)
        self._last_used = 0.0
        self.runs_wait = False  # for the GPU, so that their samples hold host time

    def sample(
        self, runs: Sequence[Run], rounds: int, before: Run | None = None
    ) -> list[list[float]]:
        """Take `rounds` samples of each run, in microseconds. It must have been called before.

        `before` comes ahead of every launch, and is not timed.
        """
        order = [i for _ in range(rounds) for i in self._random.sample(range(len(runs)), len(runs))]
        with torch.cuda.device(self._where):
            stream = torch.cuda.current_stream()
            if time.perf_counter() - self._last_used > IDLE_S:
                for _ in range(WARM_UP_FLUSHES):
                    self._flush()
            sleep(FIRST_LEAD_CLOCKS)  # an idle GPU would overtake the first launch
            events = [self._enqueue(runs[index], before, stream) for index in order]
            stream.synchronize()
        self._last_used = time.perf_counter()
        samples: list[list[float]] = [[] for _ in runs]
        for index, (start, end) in zip(order, events, strict=True):
            samples[index].append(1e3 * start.elapsed_time(end))
        return samples

    def sum_of_pieces(self, run: RunInPieces, before: Run, leads: dict[int, int]) -> float:
        """Take one sample of a run that waits for the GPU between its launches.

        Each piece is queued behind a pause. If the host outlasts it, as it may after a sleep, the
        sample is taken again. `leads` keeps the pauses that this run's pieces have proved to need.
        """
        for _ in range(MAX_TAKES):
            before()
            time_us, overtaken = self._time_pieces(run, leads)
            is_clean = overtaken <= leads.keys()
            for place in overtaken:
                # A piece that outlasts the long pause too is itself waiting for the GPU.
                leads[place] = FIRST_LEAD_CLOCKS if place in leads else LONG_LEAD_CLOCKS
            if is_clean:
                break
        return max(time_us, SHORTEST_US)

    def _time_pieces(self, run: RunInPieces, leads: dict[int, int]) -> tuple[float, set[int]]:
        """Add up the pieces' times, and list those that the GPU reached before they were queued."""
        events: list[tuple[Any, Any]] = []
        overtaken = set()

        @contextmanager
        def piece() -> Iterator[None]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            sleep(leads.get(len(events), FIRST_LEAD_CLOCKS))
            start.record()
            yield
            end.record()
            if start.query():
                overtaken.add(len(events))
            events.append((start, end))

        with torch.cuda.device(self._where):
            self._flush()
            run(piece)
        for _, end in events:
            end.synchronize()
        return sum(1e3 * start.elapsed_time(end) for start, end in events), overtaken

    def _flush(self) -> None:
        # Reading leaves L2 clean; after a write, the kernel would pay for our write-backs.
        torch.amax(self._filler, dim=1, out=self._sink)

    def _enqueue(self, run: Run, before: Run | None, stream: torch.cuda.Stream) -> tuple[Any, Any]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        lead_clocks = FIRST_LEAD_CLOCKS
        if self.rest_us:
            sleep(int(self.rest_us * self._clock_mhz))
        while True:
            if before:
                before()
            self._flush()
            start.record(stream)
            run()
            end.record(stream)
            # A run that itself waits for the GPU can never be queued ahead: take it as it is.
            self.runs_wait |= lead_clocks > LAST_LEAD_CLOCKS
            if not start.query() or self.runs_wait:
                return start, end
            sleep(lead_clocks)
            lead_clocks *= 2


class HostTimer:
    """Reads the wall clock, for the interpreter."""

    clock = staticmethod(time.perf_counter)
    rest_us = 0.0  # ignored

    def sample(
        self, runs: Sequence[Run], rounds: int, before: Run | None = None
    ) -> list[list[float]]:
        samples: list[list[float]] = [[] for _ in runs]
        for _ in range(rounds):
            for run, times in zip(runs, samples, strict=True):
                if before:
                    before()
                start = self.clock()
                run()
                times.append(1e6 * (self.clock() - start))
        return samples

    def sum_of_pieces(self, run: RunInPieces, before: Run, leads: dict[int, int]) -> float:
        before()
        times_us = []

        @contextmanager
        def piece() -> Iterator[None]:
            start = self.clock()
            yield
            times_us.append(1e6 * (self.clock() - start))

        run(piece)
        return max(sum(times_us), SHORTEST_US)


def timer_for(device: Device, where: torch.device) -> GpuTimer | HostTimer:
    """Make the timer for a card. Short of memory, it makes do with a warmer L2."""
    if where.type != "cuda" or device.interpreted:
        return HostTimer()
    room = free_bytes(where, 4 * MAX_FLUSH_BYTES) / 4
    return GpuTimer(device, where, max(min(room, MAX_FLUSH_BYTES), MIB))
