"""Times a function without its Python.

On a GPU the whole call is queued behind a pause that outlasts it, so its kernels run back to back.
That cannot be done for a function that waits for the GPU, nor in the interpreter. There each launch
and each operator is timed alone, and the times are added up.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.search.search import MIN_ROUNDS
from tilewright._core.trial import Candidate
from tilewright._gpu.snapshot import synchronize
from tilewright._gpu.timer import GpuTimer, Piece, Run
from tilewright._torch.machinery import without_modes
from tilewright._torch.operations import Operation, watching_operations
from tilewright._triton.launches import Arguments, watching_launches
from tilewright._tuner.stopwatch import Stopwatch

PAUSE_FACTOR = 1.5  # of the host's time for a call, which varies
MAX_RACE_US = 500_000  # of the host's time; the search reckons only with the GPU's


class FunctionStopwatch(Stopwatch):
    _reset: Run

    def __init__(self, device: Device, where: torch.device, reset: Run) -> None:
        super().__init__(device, where, reset)
        self._host_us: dict[Candidate, float] = {}
        self._leads: dict[Candidate, dict[int, int]] = defaultdict(dict)

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        timer, runs = self.timer, [self._runs[candidate] for candidate in candidates]
        if isinstance(timer, GpuTimer):
            pause_us = PAUSE_FACTOR * max(map(self._host_time_us, candidates))
            rounds = min(rounds, max(int(MAX_RACE_US / pause_us / len(runs)), MIN_ROUNDS))
            if not timer.runs_wait:
                timer.rest_us = pause_us
                samples = super().sample(candidates, rounds)
                if not timer.runs_wait:
                    return samples
        turns = [[self._piece_by_piece(c) for c in candidates] for _ in range(rounds)]
        return [list(times_us) for times_us in zip(*turns, strict=True)]

    def _host_time_us(self, candidate: Candidate) -> float:
        """Time the host's side of two calls. The quicker counts, as the first may set things up."""
        if candidate not in self._host_us:
            self._host_us[candidate] = min(self._wall_us(self._runs[candidate]) for _ in range(2))
        return self._host_us[candidate]

    def _wall_us(self, run: Run) -> float:
        self._reset()
        synchronize(self._where)
        start = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - start)

    def _piece_by_piece(self, candidate: Candidate) -> float:
        in_pieces = partial(self._in_pieces, self._runs[candidate])
        return self.timer.sum_of_pieces(in_pieces, self._reset, self._leads[candidate])

    def _in_pieces(self, run: Run, piece: Piece) -> None:
        def around_operation(operation: Operation, step: Run) -> Any:
            if not operation.computes or self._where.type not in operation.device_types:
                return step()
            with piece(), watching_launches(None):  # those of a custom operator are in its time
                return step()

        def around_launch(_: Any, arguments: Arguments, send: Callable[[Arguments], Any]) -> Any:
            with without_modes(), piece():
                return send(arguments)

        with watching_operations(around_operation), watching_launches(around_launch):
            run()
