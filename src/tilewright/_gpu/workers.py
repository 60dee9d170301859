"""These processes are behind the compile pool. None of them imports the caller's script."""

import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any

LAST_WORDS_BYTES = 300


def usable_cores(idle_ranks: Callable[[], int] = int) -> int:
    """This process gets its share of the cores, and that of each rank that is waiting for it."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, which is "max" if there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    shares = max(int(ranks), 1) if ranks.isdigit() else 1
    return cores if shares == 1 else max(cores * min(1 + idle_ranks(), shares) // shares, 1)


def start_module(channel: Any, *command: str, is_apart: bool = False) -> Popen[bytes]:
    """A new Python runs the module, with `channel` as its input, and imports what this one does."""
    package_root = str(Path(__file__).parents[2])
    path = os.pathsep.join([*map(os.path.abspath, sys.path), package_root])
    variables = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    variables |= {"TRITON_INTERPRET": "0", "OPENBLAS_NUM_THREADS": "1"}
    streams: Any = {"stdin": channel.fileno(), "stdout": DEVNULL, "stderr": DEVNULL}
    return Popen(
        [sys.executable, "-m", *command], env=variables, start_new_session=is_apart, **streams
    )


class ForkServer:
    """It starts on demand. When its socket closes, even by our death, it ends each worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Popen[bytes] | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.close()

    def start(self) -> None:
        with self._lock:
            self._start()

    def ask(self, command: str, descriptors: list[int]) -> int:
        with self._lock:
            if descriptors:
                self._start()
            socket.send_fds(self._socket, [command.encode()], descriptors)
            if answer := self._socket.recv(32):
                return int(answer)
        raise OSError(f"`{sys.executable} -m tilewright._triton.worker` has ended")

    def stop(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which also wakes whoever holds the lock
        with self._lock:
            self._socket.close()
            if self._process:
                self._process.wait()
            self._process = None

    def disown(self) -> None:
        """A forked child calls this, as its copy of the socket would keep the server alive."""
        self._socket.close()
        self._process = None

    def _start(self) -> None:
        if self._process is None or self._process.poll() is not None:
            self._socket.close()
            self._socket, theirs = socket.socketpair()
            with theirs:
                # It gets a session of its own, since Ctrl-C is for the caller.
                self._process = start_module(theirs, "tilewright._triton.worker", is_apart=True)


class Worker:
    def __init__(self, server: ForkServer, module: str) -> None:
        """The server imports `module` first, so that its other workers need not."""
        self._server = server
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection: Connection
        self.connection, theirs = Pipe()
        with theirs:
            self._pid = server.ask(f"start {module}", [theirs.fileno(), self._stderr.fileno()])

    def stop(self) -> str:
        """The result says how it ended."""
        status = None
        with suppress(OSError):
            status = self._server.ask(f"stop {self._pid}", [])
        with self.connection, self._stderr as stderr:
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - LAST_WORDS_BYTES, 0))
            return f"status {status} {stderr.read().decode(errors='replace')}".strip()
