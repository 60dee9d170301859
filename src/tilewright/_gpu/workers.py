"""The processes behind the compile pool. None of them imports the caller's script."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

LAST_WORDS_BYTES = 300


def usable_cores() -> int:
    """This process's share of the cores that it and its fellow ranks may use."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, which is "max" if there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    return max(cores // (max(int(ranks), 1) if ranks.isdigit() else 1), 1)


def child_environment() -> dict[str, str]:
    """For a Python that must import what this one does."""
    package_root = str(Path(__file__).parents[2])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(os.path.abspath, sys.path), package_root]),
        "PYTHONSAFEPATH": "1",
        "TRITON_INTERPRET": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }


class ForkServer:
    """Starts on demand. When its socket closes, even by our death, it ends every worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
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
        """For the child of a fork, whose copy of the socket would keep the server alive."""
        self._socket.close()
        self._process = None

    def _start(self) -> None:
        if self._process is None or self._process.poll() is not None:
            self._socket.close()
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "tilewright._triton.worker"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=child_environment(),
                    start_new_session=True,  # Ctrl-C is for the caller
                )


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
        """Says how it ended."""
        status = None
        with suppress(OSError):
            status = self._server.ask(f"stop {self._pid}", [])
        with self.connection, self._stderr as stderr:
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - LAST_WORDS_BYTES, 0))
            return f"status {status} {stderr.read().decode(errors='replace')}".strip()
