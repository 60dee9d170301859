"""A `LiveBench` tries an op's candidates on real hardware, or in the interpreter."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from tilewright._core.errors import NoKernelError
from tilewright._core.launch import Binary
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.program import start_compiling, wait_for_binaries
from tilewright._gpu.snapshot import is_alive, synchronize
from tilewright._gpu.timer import Run, timer_for
from tilewright._tuner.progress import Progress
from tilewright._tuner.task import Task


class LiveBench:
    def __init__(
        self,
        task: Task[Any],
        where: torch.device,
        expected: list[Candidate],
        journal: Journal | None = None,
        rests: bool = False,
    ) -> None:
        """Compiling `expected` starts at once, so that setting up the GPU hides behind it.

        A bench that `rests` idles between launches, as a long sweep would else throttle the GPU.
        """
        self._task, self._where, self._rests = task, where, rests
        self._journal = journal or Journal(None)
        self._progress = Progress(str(task))
        self._compiling: dict[Candidate, list[Future[Binary]]] = {}
        self._start_compiling(expected)
        self._harness = task.harness(where)
        synchronize(where)  # so that no candidate is blamed for the caller's own fault
        self._timer = timer_for(task.device, where)
        self._runs: dict[Candidate, Run] = {}
        if not all(future.done() for futures in self._compiling.values() for future in futures):
            # The first use of PyTorch's own kernels is slow, and the workers are busy anyway.
            self._harness.check(lambda: None)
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
        return self._harness.check(self._runs[candidate])

    def _start_compiling(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            if candidate not in self._compiling:
                plan = self._task.plan(candidate)
                self._compiling[candidate] = start_compiling(plan, self._task.device)

    def _prepare(self, candidate: Candidate) -> Trial:
        try:
            binaries = wait_for_binaries(self._compiling[candidate], self._task.device)
            run = self._harness.bind(candidate)
            with self._journal.launching(candidate):
                run()
                synchronize(self._where)
        except CandidateError as error:
            return Trial(candidate, error.status, str(error))
        except torch.OutOfMemoryError:
            raise  # says nothing about the candidate
        except RuntimeError as error:
            stop_if_fatal(error, candidate, self._where, self._journal, str(self._task))
            return Trial(candidate, Status.LAUNCH_ERROR, str(error))
        self._runs[candidate] = run
        resources = binaries[-1].resources if binaries else None
        return Trial(candidate, compile_s=sum(b.compile_s for b in binaries), resources=resources)


def stop_if_fatal(
    error: Exception, candidate: Candidate, where: torch.device, journal: Journal, subject: str
) -> None:
    """A candidate that has ended CUDA ends the search too, and the journal condemns it."""
    if not is_alive(where):
        from tilewright._triton.compiler import describe_error  # imports Triton

        reason = describe_error(error).splitlines()[0]
        journal.note(Trial(candidate, Status.FATAL, reason))
        raise NoKernelError(
            f"{subject}: {candidate} left CUDA unusable ({reason}). If results persist, the next "
            "run skips it; for a kernel of your own, isolate=True survives such configs."
        ) from error
