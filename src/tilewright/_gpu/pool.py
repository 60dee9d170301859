"""Worker processes compile in parallel, and keep a compiler's crash from reaching the caller."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tilewright._core.compilation import Failure, IrSpec, Loss, Lowered
from tilewright._core.counts import COUNTS
from tilewright._core.launch import KernelSpec
from tilewright._core.patches import LOST_KERNELS, PATCHES
from tilewright._core.trial import CandidateError, PatchError, Status
from tilewright._gpu.workers import ForkServer, Worker, usable_cores

IDLE_S = 30  # the workers hold memory, so they do not outstay the tuning
COMPILE_LIMIT_S = 180
MAX_WORKERS = 32
POLL_S = 0.05
# The lowest priority goes first. A job that nobody has asked for yet has AHEAD or more.
URGENT, WANTED, AHEAD = -1, 0, 1
AHEAD_LIMIT_S = 4.0  # after this long, such a job gives its worker to one that is wanted

Spec = KernelSpec | IrSpec


class Job(Future[Any]):
    """A job gives a Binary for a KernelSpec and a CacheEntry for an IrSpec, or a CandidateError."""

    def __init__(self, spec: Spec, priority: int) -> None:
        super().__init__()
        self.spec, self.priority = spec, priority
        self.started: float | None = None
        self.digest = ""  # of its code, once lowered
        self.original = self  # the job that compiles that code
        self.abandoned = False

    @property
    def running_s(self) -> float:
        started = self.original.started
        return 0.0 if started is None else time.perf_counter() - started

    def hurry(self, priority: int = WANTED) -> None:
        for job in (self, self.original):
            job.priority = min(job.priority, priority)

    def abandon(self) -> None:
        """This frees the job's core. The job then fails, unless it has finished."""
        self.original.abandoned = True


class CompilePool:
    """Workers start on demand, and end when idle or when this process does."""

    def __init__(self) -> None:
        self._server = ForkServer()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._close)

    def _reset(self) -> None:
        self._server.disown()
        self._changed = threading.Condition()
        self._queue: list[Job] = []
        self._jobs: dict[Spec, Job] = {}
        self._originals: dict[str, Job] = {}
        self._threads = 0
        self._idle_threads = 0
        self._closed = False
        self._idle_ranks: Callable[[], int] = int
        self._server = ForkServer()  # last, as a sandbox refuses its socket

    def start(self) -> None:
        """The workers' import of Triton then overlaps with what comes before the first job."""
        with self._changed:
            if not self._threads:
                self._add_thread()
                self._server.start()

    def submit(self, spec: Spec, priority: int = WANTED) -> Job:
        with self._changed:
            job = self._jobs.get(spec)
            if job is None or (job.original.abandoned and not job.done()):
                job = self._jobs[spec] = Job(spec, priority)
                COUNTS.compiles += 1
                self._queue.append(job)
                self._grow(priority == URGENT)
                self._changed.notify()
            job.hurry(priority)
            return job

    def take_over(self, job: Job) -> bool:
        """A job that was started ahead is now wanted. The answer is no if it has been given up."""
        with self._changed:
            job.hurry()
            return not job.original.abandoned

    def find(self, spec: Spec) -> Job | None:
        return self._jobs.get(spec)

    @contextmanager
    def borrowing(self, idle_ranks: Callable[[], int]) -> Iterator[None]:
        """Meanwhile the pool may also use the cores of so many other ranks."""
        before, self._idle_ranks = self._idle_ranks, idle_ranks
        try:
            yield
        finally:
            self._idle_ranks = before

    def _grow(self, urgent: bool = False) -> None:
        if len(self._queue) > self._idle_threads:
            room = min(usable_cores(self._idle_ranks), MAX_WORKERS) + urgent - self._threads
            for _ in range(min(room, len(self._queue) - self._idle_threads)):
                self._add_thread()

    def _add_thread(self) -> None:
        self._threads += 1
        self._idle_threads += 1
        threading.Thread(target=self._serve, name="tilewright", daemon=True).start()

    def _close(self) -> None:
        self._closed = True
        self._server.stop()

    def _serve(self) -> None:
        worker = None
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, IDLE_S) or self._closed:
                    self._retire(worker)
                    return
                job = min(self._queue, key=lambda job: job.priority)
                self._queue.remove(job)
                self._idle_threads -= 1
            outcome, worker = self._compile(job, worker)
            with self._changed:
                self._idle_threads += 1
                self._grow()  # more ranks may have come to wait
            if job.original is job:
                self._finish(job, outcome)
            else:
                job.original.add_done_callback(
                    lambda done, job=job: self._finish(job, done.exception() or done.result())  # type: ignore[misc]
                )

    def _retire(self, worker: Worker | None) -> None:
        self._threads -= 1
        self._idle_threads -= 1
        if worker:
            worker.stop()
        if not self._threads:
            self._server.stop()
            self._originals.clear()

    def _compile(self, job: Job, worker: Worker | None) -> tuple[Any, Worker | None]:
        """The result is the outcome, and the worker if it lives on."""
        if job.abandoned:  # while it was queued, which need not cost a warm worker
            return CandidateError(Status.SKIPPED, "no longer wanted"), worker
        module = job.spec.kernel.partition(":")[0] if isinstance(job.spec, KernelSpec) else ""
        try:
            worker = worker or Worker(self._server, module)
        except Exception as error:
            return PatchError(f"no compile worker starts: {error!r}"), None
        try:
            job.started = time.perf_counter()
            worker.connection.send(job.spec)
            while not job.abandoned and job.running_s < COMPILE_LIMIT_S:
                if not worker.connection.poll(POLL_S):
                    self._make_way(job)
                    continue
                reply = worker.connection.recv()
                if isinstance(reply, Loss):
                    PATCHES[reply.patch].lose(reply.cause)
                elif isinstance(reply, Lowered):
                    worker.connection.send(self._claim(job, reply.digest))
                else:
                    return _error_of(job, reply) if isinstance(reply, Failure) else reply, worker
        except Exception:
            reason = f"the compiler's process ended with {worker.stop()}"
            return CandidateError(Status.COMPILE_ERROR, reason), None
        worker.stop()
        status = Status.SKIPPED if job.abandoned else Status.COMPILE_ERROR
        return CandidateError(status, f"still compiling after {job.running_s:.1f} s"), None

    def _make_way(self, job: Job) -> None:
        if job.running_s > AHEAD_LIMIT_S:
            with self._changed:
                if job.priority >= AHEAD and any(j.priority < AHEAD for j in self._queue):
                    job.abandon()

    def _claim(self, job: Job, digest: str) -> bool:
        with self._changed:
            original = self._originals.get(digest)
            if original is None or original.abandoned:
                original = self._originals[digest] = job
            job.digest, job.original = digest, original
            job.hurry(job.priority)
            return original is job

    def _finish(self, job: Job, outcome: Any) -> None:
        failed = isinstance(outcome, BaseException)
        with self._changed:
            # A failure's cause may pass, and Triton's cache now holds what came of an IrSpec.
            if (failed or isinstance(job.spec, IrSpec)) and self._jobs.get(job.spec) is job:
                del self._jobs[job.spec]
            if failed and self._originals.get(job.digest) is job:
                del self._originals[job.digest]
        if failed:
            job.set_exception(outcome)
        else:
            job.set_result(outcome)


def _error_of(job: Job, failure: Failure) -> CandidateError:
    if not failure.blames_patch:
        return CandidateError(Status.COMPILE_ERROR, failure.reason)
    if isinstance(job.spec, KernelSpec):
        LOST_KERNELS.add(job.spec.kernel)
    return PatchError(failure.reason)


POOL = CompilePool()
