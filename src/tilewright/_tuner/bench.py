"""Tries a tunable's candidates on the card, in the order in which they finish compiling."""

import logging
import time
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from functools import partial
from math import inf
from typing import TYPE_CHECKING

import torch

from tilewright._core.errors import NoKernelError
from tilewright._core.search.search import Trials, all_failed, working
from tilewright._core.search.stragglers import Evidence
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.snapshot import is_alive
from tilewright._tuner.check import CannotCheckError
from tilewright._tuner.isolation import Quarantine, can_isolate, shared_quarantine
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.progress import Progress
from tilewright._tuner.references import SameBits
from tilewright._tuner.tunable import Build, NotCompiledError, Runner, Tunable, Urgency

if TYPE_CHECKING:
    from tilewright._tuner.launch import KernelLaunch

logger = logging.getLogger("tilewright")

POLL_S = 0.05
ROOMY_BUDGET_S = 20  # has room for the seconds in which another process starts
MAX_REGISTERS = 512 if torch.version.hip else 255  # of a thread
# These say nothing about the candidate in hand, and so end the search.
NOT_ITS_FAULT = (torch.OutOfMemoryError, CannotRestoreError, CannotCheckError)


class Bench:
    """Compiles, runs, times and checks candidates for `_core.search`.

    As a context manager, it leaves the caller's memory as it found it.
    """

    def __init__(
        self,
        tunable: Tunable,
        trials: Trials,
        journal: Journal,
        builds: Mapping[Candidate, Build] | None = None,
        distrusts_all: bool = False,
    ) -> None:
        """`trials` is the search's own dict, and `builds` were started in the background.

        If it `distrusts_all`, each first launch is isolated, where that is possible.
        """
        self._distrusts_all = distrusts_all
        self._tunable, self._trials, self._journal = tunable, trials, journal
        self._early_builds = dict(builds or {})
        self._progress = Progress(str(tunable))
        self._runs: dict[Candidate, GuardedRun] = {}
        self._ready: set[Candidate] = set()
        self._by_identity: dict[Hashable, Candidate] = {}
        self._is_warm = False
        self._origin_us = 0.0  # the best time before a walk's step in hand
        where, is_interpreted = tunable.where, tunable.device.interpreted
        if tunable.space.invents or distrusts_all:
            waits = (tunable.options.time_budget_s or inf) < ROOMY_BUDGET_S
            self._quarantine: Quarantine = shared_quarantine(where, is_interpreted, waits)
        else:
            self._quarantine = Quarantine(where, is_interpreted)
        self._deadline = time.perf_counter() + (tunable.options.time_budget_s or inf)
        self._memory = Memory(tunable.where, tunable.key.get("kernel", ""))
        self.checker = tunable.checker(self._memory, self._runs)
        self.stopwatch = tunable.stopwatch(self._memory)
        self.failures = Failures()
        self.waits_for_all = tunable.waits_for_all
        self._skips_duplicates = True
        self._same_bits: SameBits | None = None
        self.trusted: Collection[Candidate] = ()  # earlier winners, which have passed the check
        self.is_disputed = False  # the last candidate checked has no majority for its result

    def __enter__(self) -> "Bench":
        with ExitStack() as stack:
            stack.callback(self._quarantine.close)
            self._tunable.protect(stack.enter_context(self._memory))
            if self._tunable.options.isolate:
                self._quarantine.start()  # which takes seconds, that hide behind the compiling
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._exits.close()
        finally:
            vars(self).clear()  # the caller's tensors go now, and not at the next collection

    def prepare(self, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        wanted = [c for c in candidates if c not in self._ready]
        builds = self._start(wanted)
        # Only an author's walk has the steps to make up for configs that it has not waited for.
        if self._tunable.space.invents and self._tunable.options.explore:
            timed = working(self._trials, self._trials)
            self._origin_us = min((self._trials[c].time_us for c in timed), default=0.0)
        try:
            with self._progress:
                while builds:
                    self._progress.show(f"tried {len(wanted) - len(builds)} of {len(wanted)}")
                    yield from self._advance(builds)
        finally:
            for build in builds.values():
                build.abandon()

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        with self._progress:
            self._progress.show(f"timing {len(candidates)}")
            return self.stopwatch.sample(candidates, rounds)

    def check(self, candidate: Candidate) -> str | None:
        if self.checker.needs_every_result and candidate not in self.trusted:
            for _ in self.prepare(working(self._trials, self._trials)):
                pass
        fault, self.is_disputed, _ = self.checker.check(candidate)
        return fault

    def leave_nothing_out(self) -> None:
        """Try every candidate that is asked for, so that no compile time changes the outcome."""
        self.waits_for_all, self._skips_duplicates, self._deadline = True, False, inf

    def insist_on_bits_of(self, first: Candidate) -> None:
        """Pass over every candidate, tried or still to come, whose bits are not this one's."""
        self._same_bits = SameBits(self._memory, self._runs, self._tunable.options.scratch, first)
        if not self._same_bits.repeats():
            logger.warning(
                "%s: bitwise cannot hold, as %s gives other bits in each run. Atomics do that",
                self._tunable,
                first,
            )
        for candidate in working(self._ready - {first}, self._trials):
            if reason := self._same_bits.objection(candidate):
                self._trials[candidate] = Trial(candidate, Status.SKIPPED, reason)

    def _start(self, candidates: list[Candidate]) -> dict[Candidate, Build]:
        builds = {c: self._early_builds.pop(c) for c in candidates if c in self._early_builds}
        builds |= self._tunable.build([c for c in candidates if c not in builds], Urgency.SEARCH)
        is_waiting = not all(build.done() for build in builds.values())
        if is_waiting and not self._is_warm and self._tunable.where.type == "cuda":
            # The first use of PyTorch's own kernels is slow, and the workers are busy anyway.
            self._is_warm = True
            self.checker.warm_up()
            self.stopwatch.warm_up()
        return builds

    def _advance(self, builds: dict[Candidate, Build]) -> Iterator[Trial]:
        """Try a candidate that has compiled. If there is none, drop the stragglers and wait."""
        is_late = time.perf_counter() > self._deadline and bool(working(self._trials, self._trials))
        ready = next((c for c, build in builds.items() if build.done()), None)
        if ready and (ready in self._trials or not is_late):
            try:
                yield self._try(ready, builds.pop(ready))
            except NotCompiledError as cut:
                builds[ready] = cut.build
            return
        yield from self._drop_stragglers(builds, is_late)
        jobs = [job for build in builds.values() for job in build.unfinished()]
        futures.wait(jobs, POLL_S, futures.FIRST_COMPLETED)

    def _drop_stragglers(self, builds: dict[Candidate, Build], is_late: bool) -> Iterator[Trial]:
        trials = {} if self.waits_for_all else self._trials
        evidence = Evidence(trials, MAX_REGISTERS, self._origin_us)
        for candidate, build in list(builds.items()):
            running_s = max((job.running_s for job in build.jobs), default=0.0)
            reason = "out of time" if is_late else evidence.against(candidate, running_s)
            if reason and candidate not in self._trials:
                del builds[candidate]
                needed = {job.original for other in builds.values() for job in other.jobs}
                if needed.isdisjoint(job.original for job in build.jobs):
                    build.abandon()
                yield Trial(candidate, Status.SKIPPED, reason)

    def _try(self, candidate: Candidate, build: Build) -> Trial:
        try:
            runner = self._tunable.bind(candidate, build)
            original = self._original_of(candidate, runner)
            if original:
                self._runs[candidate] = self._runs[original]  # for a vote that asks for its result
                self.checker.record_duplicate(candidate, original)
                return Trial(candidate, Status.SKIPPED, f"the same binary as {original}")
            with self._journal.launching(candidate):
                return self._first_run(candidate, runner)
        except (NotCompiledError, *NOT_ITS_FAULT):
            raise
        except Exception as error:
            self.checker.forget(candidate)
            trial = self.failures.add(candidate, error)
            self._stop_if_fatal(trial, error)
            return trial

    def _first_run(self, candidate: Candidate, runner: Runner) -> Trial:
        self._runs[candidate] = runner.run_guarded
        outcome = self._memory.run(runner.run_guarded, True, partial(self._isolate, candidate))
        fault = self.checker.record(candidate, outcome)
        if fault:
            return Trial(candidate, Status.WRONG, fault)
        del outcome  # so that the timing has its memory
        if self._same_bits and (reason := self._same_bits.objection(candidate)):
            return Trial(candidate, Status.SKIPPED, reason)
        samples_us = self.stopwatch.add(candidate, runner.run, self._trials.get(candidate))
        self._ready.add(candidate)
        compile_s = sum(runner.compile_times_s)
        return Trial(candidate, Status.OK, "", samples_us, compile_s, runner.resources)

    def _original_of(self, candidate: Candidate, runner: Runner) -> Candidate | None:
        """Find an earlier candidate that launches the same binary in the same way."""
        if runner.identity is None or not self._skips_duplicates or candidate in self._trials:
            return None
        original = self._by_identity.get(runner.identity)
        if original in self._ready and self.stopwatch.times_the_gpu:
            return original
        self._by_identity[runner.identity] = candidate
        return None

    def _isolate(self, candidate: Candidate, launch: "KernelLaunch") -> None:
        """Try a launch in another process first, if there is a reason to distrust it."""
        if self._tunable.space.is_invented(candidate):
            self._quarantine.try_out(launch, is_fenced=True)
        elif self._tunable.options.isolate and candidate not in self._trials:
            self._quarantine.try_out(launch)
        elif (self._distrusts_all or candidate in self._journal.suspects) and can_isolate(launch):
            try:
                self._quarantine.try_out(launch)
            except CandidateError as error:
                if error.status is Status.FATAL:  # or else it gets its second chance here
                    raise

    def _stop_if_fatal(self, failed: Trial, error: Exception) -> None:
        """End the search if a candidate has ended CUDA. The journal then condemns it."""
        if is_alive(self._tunable.where):
            return
        reason = failed.reason.partition("\n")[0]
        self._journal.note(Trial(failed.candidate, Status.FATAL, reason))
        raise NoKernelError(
            f"{self._tunable}: {failed.candidate} left CUDA unusable ({reason}). If results "
            "persist, the next run skips it; for a kernel of your own, isolate=True survives "
            "such configs."
        ) from error


class Failures:
    """Collects the errors that candidates raise, and makes one of them if none is left."""

    def __init__(self) -> None:
        self._errors: list[tuple[Trial, Exception]] = []

    def add(self, candidate: Candidate, error: Exception) -> Trial:
        if isinstance(error, CandidateError):
            trial = Trial(candidate, error.status, str(error))
        else:
            from tilewright._triton.compiler import describe_error, status_of  # imports Triton

            trial = Trial(candidate, status_of(error), describe_error(error))
        self._errors.append((trial, error))
        return trial

    def common_error(self, failed: int) -> Exception | None:
        """Give the error that all `failed` candidates raised, if it is the caller's mistake."""
        causes = {(type(error), trial.reason) for trial, error in self._errors}
        if len(self._errors) != failed or len(causes) != 1:
            return None
        trial, error = self._errors[0]
        is_candidates = isinstance(error, CandidateError) or trial.status is Status.TOO_BIG
        return None if is_candidates else error

    def error(self, trials: Collection[Trial]) -> Exception:
        return self.common_error(len(trials)) or all_failed(trials)
