"""Compiles in worker processes: in parallel, and out of reach of a compiler crash."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from tilewright._core.launch import Binary, KernelSpec
from tilewright._core.trial import CandidateError, Status

IDLE_S = 30  # a worker holds 200 MB, so it does not outstay the tuning
COMPILE_LIMIT_S = 180
MAX_WORKERS = 32


def usable_cores() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    sharing = max(int(ranks), 1) if ranks.isdigit() else 1
    return max(len(os.sched_getaffinity(0)) // sharing, 1)


class CompilePool:
    """Workers start on demand, and end when idle or when this process does."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[KernelSpec] = queue.SimpleQueue()
        self._results: dict[KernelSpec, Future[Binary]] = {}
        self._workers = 0
        self._unfinished = 0

    def submit(self, spec: KernelSpec) -> Future[Binary]:
        """The future raises CandidateError if the kernel does not compile."""
        with self._lock:
            if spec not in self._results:
                self._results[spec] = Future()
                self._jobs.put(spec)
                self._unfinished += 1
                if self._workers < min(self._unfinished, usable_cores(), MAX_WORKERS):
                    self._workers += 1
                    threading.Thread(target=self._serve, name="tilewright", daemon=True).start()
            return self._results[spec]

    def knows(self, spec: KernelSpec) -> bool:
        return spec in self._results

    def _next_job(self) -> KernelSpec | None:
        while True:
            with suppress(queue.Empty):
                return self._jobs.get(timeout=IDLE_S)
            with self._lock:
                if self._jobs.empty():
                    self._workers -= 1
                    return None

    def _serve(self) -> None:
        worker = _Worker()
        while (spec := self._next_job()) is not None:
            reply = worker.compile(spec)
            with self._lock:
                self._unfinished -= 1
                future = self._results[spec]
                if isinstance(reply, str):
                    del self._results[spec]  # the cause may pass, so a later search asks again
            if isinstance(reply, str):
                future.set_exception(CandidateError(Status.COMPILE_ERROR, reply))
            else:
                future.set_result(reply)
        worker.stop()


class _Worker:
    """A plain subprocess: unlike multiprocessing's, it never imports the caller's script."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, spec: KernelSpec) -> Binary | str:
        watchdog = threading.Timer(COMPILE_LIMIT_S, self._kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            process = self._process = self._process or _start_process()
            assert process.stdin and process.stdout
            pickle.dump(spec, process.stdin)
            process.stdin.flush()
            reply: Binary | str = pickle.load(process.stdout)
            return reply
        except Exception as error:
            return f"the compiler's process ended with status {self.stop()} ({error!r})"
        finally:
            watchdog.cancel()

    def _kill(self) -> None:
        if process := self._process:
            process.kill()

    def stop(self) -> int | None:
        self._kill()
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(OSError):
            process.communicate()
        return process.wait()


def _start_process() -> subprocess.Popen[bytes]:
    package_root = str(Path(__file__).parents[2])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(os.path.abspath, sys.path), package_root]),
        "PYTHONSAFEPATH": "1",
        "TRITON_INTERPRET": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-m", "tilewright._triton.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )


POOL = CompilePool()
