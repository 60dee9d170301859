"""The search's Bench on real hardware, or in the interpreter."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import torch

from tilewright._core.launch import Binary
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.program import start_compiling, wait_for_binaries
from tilewright._gpu.timer import Run, timer_for
from tilewright._tuner.progress import Progress
from tilewright._tuner.task import Task


class LiveBench:
    def __init__(
        self, task: Task, where: torch.device, expected: list[Candidate], rests: bool = False
    ) -> None:
        """Compiling `expected` starts at once, so that setting up the GPU hides behind it.

        A bench that `rests` idles between launches, as a long sweep would else throttle the GPU.
        """
        self._task, self._rests = task, rests
        self._progress = Progress(str(task))
        self._compiling: dict[Candidate, list[Future[Binary]]] = {}
        self._start_compiling(expected)
        self._rig = task.rig(where)
        self._timer = timer_for(task.device, where)
        self._runs: dict[Candidate, Run] = {}
        if not all(future.done() for futures in self._compiling.values() for future in futures):
            # The first use of PyTorch's own kernels is slow, and the workers are busy anyway.
            self._rig.check(lambda: None)
            self._timer.sample([lambda: None], rounds=1)

    def prepare(self, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        self._start_compiling(candidates)
        # PyTorch's candidates go first: loading cuBLAS is another wait to hide.
        waiting = sorted(set(candidates) - self._runs.keys())
        with self._progress:
            for done, candidate in enumerate(waiting):
                self._progress.show(f"compiled {done} of {len(waiting)}")
                yield self._prepare(candidate)

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        if self._task.device.interpreted:  # whose launches are slow, and whose times mean nothing
            rounds = min(rounds, 1)
        with self._progress:
            self._progress.show(f"timing {len(candidates)}")
            samples = self._timer.sample([self._runs[c] for c in candidates], rounds)
        if self._rests and samples:
            self._timer.rest_us = 2 * min(map(min, samples))
        return samples

    def check(self, candidate: Candidate) -> str | None:
        return self._rig.check(self._runs[candidate])

    def _start_compiling(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            if candidate not in self._compiling:
                plan = self._task.plan(candidate)
                self._compiling[candidate] = start_compiling(plan, self._task.device)

    def _prepare(self, candidate: Candidate) -> Trial:
        try:
            binaries = wait_for_binaries(self._compiling[candidate], self._task.device)
            run = self._rig.bind(candidate)
            run()
        except CandidateError as error:
            return Trial(candidate, error.status, str(error))
        except torch.OutOfMemoryError:
            raise  # says nothing about the candidate
        except RuntimeError as error:
            return Trial(candidate, Status.LAUNCH_ERROR, str(error))
        self._runs[candidate] = run
        return Trial(
            candidate,
            compile_s=sum(binary.compile_s for binary in binaries),
            resources=binaries[-1].resources if binaries else None,
        )
