"""A `ConfigBench` tries a user's configs in the order in which they finish compiling."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from tilewright._autotune.builds import Build
from tilewright._autotune.options import Options
from tilewright._core.search.comparison import Witnesses
from tilewright._core.search.search import Trials, working
from tilewright._core.search.stragglers import Evidence
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._triton.compiler import describe_error
from tilewright._tuner.live_bench import stop_if_fatal
from tilewright._tuner.progress import Progress

POLL_S = 0.05
MAX_REGISTERS = 512 if torch.version.hip else 255  # of a thread


class ConfigBench(ABC):
    verifier: Witnesses

    def __init__(
        self,
        subject: str,
        where: torch.device,
        candidates: Mapping[Candidate, Any],
        options: Options,
        trials: Trials,
        journal: Journal,
    ) -> None:
        """`trials` is the search's own dict."""
        self._subject, self._where, self._candidates = subject, where, candidates
        self._trials, self._journal = trials, journal
        self._progress = Progress(subject)
        self._launched: set[Candidate] = set()
        self._needs_witnesses = options.verify is True
        self.trusted: Collection[Candidate] = ()  # earlier winners
        self.drops_twins = False
        self.waits_for_all = False
        self.deadline = float("inf")
        self.contested = False
        self.errors: list[Exception] = []

    @abstractmethod
    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]: ...

    @abstractmethod
    def _plan(self, candidates: Sequence[Candidate]) -> dict[Candidate, Build]:
        """Each candidate must wait for its build."""

    @abstractmethod
    def _try(self, candidate: Candidate, build: Build) -> Trial | Build:
        """The result is another build, if the candidate turns out to need one."""

    def prepare(self, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        wanted = [c for c in candidates if c not in self._launched]
        planned = self._plan(wanted)
        try:
            with self._progress:
                while planned:
                    self._progress.show(f"tried {len(wanted) - len(planned)} of {len(wanted)}")
                    yield from self._advance(planned)
        finally:
            for build in planned.values():
                if build.job:
                    build.job.abandon()

    def check(self, candidate: Candidate) -> str | None:
        if self._needs_witnesses and candidate not in self.trusted:
            for _ in self.prepare(working(self._candidates, self._trials)):
                pass  # stored trials have times, but have shown no result yet
        verdict = self.verifier.verdict(candidate)
        self.contested = verdict.contested
        return verdict.fault

    def close(self) -> None:
        """The caller's tensors are let go now, not when the garbage collector next runs."""
        vars(self).clear()

    def _advance(self, planned: dict[Candidate, Build]) -> Iterator[Trial]:
        """This tries a config that has compiled, or drops those not worth the wait."""
        late = time.perf_counter() > self.deadline and working(self._candidates, self._trials)
        ready = next((c for c, build in planned.items() if build.done()), None)
        if ready and not (late and ready not in self._trials):
            outcome = self._try(ready, planned.pop(ready))
            if isinstance(outcome, Build):
                planned[ready] = outcome
            else:
                yield outcome
            return
        evidence = Evidence({} if self.waits_for_all else self._trials, MAX_REGISTERS)
        for candidate, build in list(planned.items()):
            running_s = build.job.running_s if build.job else 0.0
            reason = "out of time" if late else evidence.against(candidate, running_s)
            if reason and candidate not in self._trials:
                del planned[candidate]
                needed = {other.job.original for other in planned.values() if other.job}
                if build.job and build.job.original not in needed:
                    build.job.abandon()
                yield Trial(candidate, Status.SKIPPED, reason)
        jobs = [build.job for build in planned.values() if build.job]
        futures.wait(jobs, POLL_S, futures.FIRST_COMPLETED)

    def _failure(self, candidate: Candidate, error: Exception) -> Trial:
        stop_if_fatal(error, candidate, self._where, self._journal, self._subject)
        self.errors.append(error)
        if isinstance(error, CandidateError):
            return Trial(candidate, error.status, str(error))
        kinds = {OutOfResources: Status.TOO_BIG, CompilationError: Status.COMPILE_ERROR}
        status = next((s for kind, s in kinds.items() if isinstance(error, kind)), None)
        return Trial(candidate, status or Status.LAUNCH_ERROR, describe_error(error))
