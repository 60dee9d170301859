"""Times a kernel's configs by the caller's own `do_bench`, or by a subclass's `_bench`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from triton.runtime.autotuner import Autotuner

from tilewright._autotune.call import Call
from tilewright._autotune.space import ConfigSpace
from tilewright._core.search.search import Final
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.snapshot import Region
from tilewright._gpu.timer import Run
from tilewright._triton.benchmarker import intercepting
from tilewright._triton.jit import do_bench_of
from tilewright._tuner.memory import Memory
from tilewright._tuner.stopwatch import Stopwatch

QUANTILES = (0.5, 0.2, 0.8)
SMALLEST_MS = 1e-6


def has_own_timing(tuner: Any) -> bool:
    return do_bench_of(tuner) is not None or _overrides_bench(tuner)


class DoBenchStopwatch(Stopwatch):
    """Asks the caller's function once for each config's score, which then stands.

    A `do_bench` that only hands on the answer of `triton.testing.do_bench` gets our timer's
    instead. It is still called around the launches, as it may be there to clean up after them.
    """

    def __init__(self, call: Call, space: ConfigSpace, memory: Memory) -> None:
        super().__init__(call.device, call.where, memory.reset_for_timing)
        self._call, self._space, self._memory = call, space, memory
        self._do_bench = do_bench_of(call.tuner)
        self._scores_us: dict[Candidate, float] = {}
        self._wraps_stock = False

    @property
    def times_the_gpu(self) -> bool:
        return self._wraps_stock

    def add(self, candidate: Candidate, run: Run, known: Trial | None) -> tuple[float, ...]:
        self._runs[candidate] = run
        if known:
            if not self._wraps_stock:
                self._scores_us[candidate] = known.time_us
            return ()
        self._memory.reset()
        if _overrides_bench(self._call.tuner):
            score = self._call.subclass_bench(self._space.config(candidate))
        else:
            score, samples = self._ask([candidate], rounds=1)
            if samples and samples[0][0] / 1e3 == _first_value(score):
                self._wraps_stock = True
                return tuple(samples[0])
            if samples:  # it has made something else of our answer, so it gets a real one
                score = self._do_bench(self._kernel_call(candidate), quantiles=QUANTILES)
        self._scores_us[candidate] = _as_time_us(_first_value(score))
        return (self._scores_us[candidate],)

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        unscored = [candidate for candidate in candidates if candidate not in self._scores_us]
        samples = []
        if unscored:
            samples = self._ask(unscored, rounds)[1] or super().sample(unscored, rounds)
        timed = dict(zip(unscored, samples, strict=True))
        return [timed.get(candidate) or [self._scores_us[candidate]] for candidate in candidates]

    def final(self, effort: str) -> Final:
        return replace(super().final(effort), tie=1) if self._do_bench else super().final(effort)

    def _ask(self, candidates: list[Candidate], rounds: int) -> tuple[Any, list[list[float]]]:
        """Ask about the first candidate. If that reaches the stock benchmarker, time them all."""
        samples: list[list[float]] = []
        time_all: Callable[..., list[list[float]]] = super().sample

        def time_ms() -> float:
            samples[:] = time_all(candidates, rounds)
            return samples[0][0] / 1e3

        kernel_call = self._kernel_call(candidates[0])
        with intercepting(kernel_call, time_ms):
            return self._do_bench(kernel_call, quantiles=QUANTILES), samples

    def _kernel_call(self, candidate: Candidate) -> Run:
        """Make the call that Triton would hand to `do_bench`. It may be captured in a graph."""
        restored = self._restored

        def kernel_call() -> None:
            self._call.zero_what_is_asked()
            try:
                self._runs[candidate]()
            finally:
                self._memory.restore(restored)

        return kernel_call

    @cached_property
    def _restored(self) -> list[Region]:
        tensors = self._call.tensors_named(self._call.tuner.restore_value)
        return self._memory.declare(tensors, is_read=True)


def _overrides_bench(tuner: Any) -> bool:
    return type(tuner)._bench is not Autotuner._bench


def _first_value(score: Any) -> float:
    is_number = not hasattr(score, "__len__") or getattr(score, "ndim", 1) == 0
    return float(score if is_number else score[0])


def _as_time_us(score: float) -> float:
    """Make a time of a score. Zero and below keep their order, squeezed under any real time."""
    if not math.isfinite(score):
        raise CandidateError(Status.LAUNCH_ERROR, f"do_bench returned {score}")
    return 1e3 * (score if score >= SMALLEST_MS else SMALLEST_MS / (1 + SMALLEST_MS - score))
