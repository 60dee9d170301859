"""A user's configs are timed by our timer, or by the caller's `do_bench`."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from triton.runtime.autotuner import Autotuner

from tilewright._autotune.call import Call
from tilewright._autotune.configs import Config
from tilewright._autotune.memory import Memory
from tilewright._core.trial import Candidate, CandidateError, Status
from tilewright._gpu.timer import GpuTimer, HostTimer, Run, timer_for
from tilewright._triton.benchmarker import intercepting

QUANTILES = (0.5, 0.2, 0.8)
SMALLEST_MS = 1e-6
LONG_US = 200  # beside this, what a first launch or a crowded race adds is too little to matter


def judge_of(tuner: Any) -> Any:
    """The judge is the caller's `do_bench`, whether it was given or assigned."""
    return tuner.__dict__.get("do_bench", tuner._do_bench)


def has_own_bench(tuner: Any) -> bool:
    return type(tuner)._bench is not Autotuner._bench


class Stopwatch:
    """A do_bench that hands on the stock benchmarker's answer gets our timer's instead. It is still
    called around every launch, since it may be there to clean up after them, as fla's is.
    """

    def __init__(self, call: Call, memory: Memory, launch: Callable[[Candidate], Any]) -> None:
        self._call, self._memory, self._launch = call, memory, launch
        self._judge = judge_of(call.tuner)
        self._verdicts_us: dict[Candidate, float] = {}
        self.wraps_stock = False

    @cached_property
    def timer(self) -> GpuTimer | HostTimer:
        return timer_for(self._call.device, self._call.where)

    def first(self, candidate: Candidate, config: Config, witness: Run) -> float:
        """This takes the first sample. `witness` runs after one launch from the starting memory."""
        call, ours_ms = self._call, []

        def launch_and_time() -> float:
            time_us = self.first_launch(candidate)
            witness()
            if time_us < LONG_US or call.interpreted:
                time_us = self._time([candidate], 1)[0][0]
            ours_ms.append(time_us / 1e3)
            return ours_ms[-1]

        if has_own_bench(call.tuner):
            call.tuner.nargs = call.positional
            try:
                verdict = call.tuner._bench(*call.args, config=config, **call.kwargs)
            finally:
                call.tuner.nargs = None
        elif self._judge is None:
            return 1e3 * launch_and_time()
        else:
            verdict = self._ask(candidate, launch_and_time)
            if ours_ms == [_first_value(verdict)]:
                self.wraps_stock = True
                return 1e3 * ours_ms[0]
            if ours_ms:
                verdict = self._judge(self._kernel_call(candidate), quantiles=QUANTILES)
        self._verdicts_us[candidate] = _as_time_us(_first_value(verdict))
        if not ours_ms:
            self.first_launch(candidate)
            witness()
        return self._verdicts_us[candidate]

    def first_launch(self, candidate: Candidate) -> float:
        run = partial(self._launch, candidate)
        return self.timer.sample([run], 1, before=self._memory.reset)[0][0]

    def take_as_judged(self, candidate: Candidate, time_us: float) -> None:
        """A judge is asked only once, so a stored trial's time stands."""
        if (self._judge or has_own_bench(self._call.tuner)) and not self.wraps_stock:
            self._verdicts_us.setdefault(candidate, time_us)

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        ours = [c for c in candidates if c not in self._verdicts_us]
        samples: dict[Candidate, list[float]] = {}

        def time_ours() -> float:
            samples.update(zip(ours, self._time(ours, rounds), strict=True))
            return samples[ours[0]][0] / 1e3

        if ours and self.wraps_stock:
            self._ask(ours[0], time_ours)
        if ours and not samples:
            time_ours()
        return [samples.get(c) or [self._verdicts_us[c]] for c in candidates]

    def _time(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        runs = [partial(self._launch, candidate) for candidate in candidates]
        return self.timer.sample(runs, rounds, before=self._memory.reset_for_timing)

    def _ask(self, candidate: Candidate, time_ms: Callable[[], float]) -> Any:
        kernel_call = self._kernel_call(candidate)
        with intercepting(kernel_call, time_ms):
            return self._judge(kernel_call, quantiles=QUANTILES)

    def _kernel_call(self, candidate: Candidate) -> Run:
        """Nothing in it synchronises, as the judge may be capturing a graph."""

        def kernel_call() -> None:
            self._call.zero_what_is_asked()
            try:
                self._launch(candidate)
            finally:
                self._memory.restore_declared()

        return kernel_call


def _first_value(verdict: Any) -> float:
    is_number = not hasattr(verdict, "__len__") or getattr(verdict, "ndim", 1) == 0
    return float(verdict if is_number else verdict[0])


def _as_time_us(score: float) -> float:
    """A score need not be a time. Zero and below keep their order, squeezed under any real time."""
    if not math.isfinite(score):
        raise CandidateError(Status.LAUNCH_ERROR, f"do_bench returned {score}")
    return 1e3 * (score if score >= SMALLEST_MS else SMALLEST_MS / (1 + SMALLEST_MS - score))
