"""A `FunctionBench` tries a function's configs by calling it."""

from collections.abc import Mapping, Sequence

import torch

from tilewright._autotune.builds import Build
from tilewright._autotune.config_bench import ConfigBench
from tilewright._autotune.function.calls import Calls
from tilewright._autotune.function.stopwatch import FunctionStopwatch
from tilewright._autotune.function.verifier import BadReferenceError, FunctionVerifier
from tilewright._autotune.options import Options
from tilewright._core.device import Device
from tilewright._core.search.search import Trials
from tilewright._core.search.stragglers import likeliest_first
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.snapshot import synchronize
from tilewright._gpu.timer import Run, timer_for


class FunctionBench(ConfigBench):
    verifier: FunctionVerifier

    def __init__(
        self,
        name: str,
        calls: Calls,
        device: Device,
        runs: Mapping[Candidate, Run],
        options: Options,
        trials: Trials,
        journal: Journal,
    ) -> None:
        super().__init__(name, calls.where, runs, options, trials, journal)
        self._calls = calls
        self.verifier = FunctionVerifier(calls, runs, options.verify)
        timer = timer_for(device, calls.where)
        self._stopwatch = FunctionStopwatch(timer, calls.where, runs, calls.memory.restore)

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        return self._stopwatch.sample(candidates, rounds)

    def _plan(self, candidates: Sequence[Candidate]) -> dict[Candidate, Build]:
        """Only a call shows what a config needs compiled."""
        return {candidate: Build() for candidate in likeliest_first(candidates)}

    def _try(self, candidate: Candidate, build: Build) -> Trial | Build:
        try:
            with self._journal.launching(candidate):
                outcome = self._calls.attempt(self._candidates[candidate], candidate)
                synchronize(self._where)
                if isinstance(outcome, Build):
                    return outcome
                if fault := self.verifier.witness(candidate, outcome.outputs):
                    return Trial(candidate, Status.WRONG, fault)
                is_timed = candidate in self._trials
                samples_us = () if is_timed else tuple(self.sample([candidate], 1)[0])
        except (torch.OutOfMemoryError, CannotRestoreError, BadReferenceError):
            raise  # says nothing about the candidate
        except Exception as error:
            return self._failure(candidate, error)
        self._launched.add(candidate)
        return Trial(candidate, samples_us=samples_us, compile_s=outcome.compile_s)
