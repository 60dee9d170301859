"""The fork server starts the compile workers.

Triton is imported once, here. A worker then starts in milliseconds, so ending one in the middle of
a compilation that is no longer wanted costs next to nothing.
"""

import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tilewright._core.compilation import IrSpec
from tilewright._triton.compiler import build_binary, describe_error
from tilewright._triton.from_ir import build_cache_entry, warm_up

NICENESS = 5  # the process that waits for us has timing and a C compiler to run


def serve_forks(control: socket.socket) -> NoReturn:
    """ "start MODULE", sent with two descriptors, gets a pid back. "stop PID" gets a status."""
    scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="tilewright-")
    workers = set()
    try:
        warm_up()
        while (message := socket.recv_fds(control, 4096, 2))[0]:
            (command, _, subject), descriptors = message[0].decode().partition(" "), message[1]
            if command == "start":
                answer = _start(subject, descriptors, control)
                workers.add(answer)
            else:
                workers.remove(int(subject))
                answer = _stop(int(subject))
            control.send(str(answer).encode())
    finally:
        for pid in workers:
            _stop(pid)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # unloading LLVM takes longer than anyone should wait


def _start(module: str, descriptors: list[int], control: socket.socket) -> int:
    if module.startswith("tilewright."):  # our kernels cannot bring the server down
        importlib.import_module(module)
    if pid := os.fork():
        os.setpgid(pid, pid)  # so that its ptxas ends with it
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    try:
        control.close()
        os.nice(NICENESS)
        with suppress(OSError):  # if a compilation eats the host's memory, it should be what dies
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(descriptors[1], 2)
        _serve(Connection(descriptors[0]))
    finally:
        os._exit(0)


def _stop(pid: int) -> int:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(pool: Connection) -> None:
    def ask(question: object) -> bool:
        pool.send(question)
        return bool(pool.recv())

    while True:
        spec = pool.recv()
        reply: object
        try:
            reply = build_cache_entry(spec, ask) if isinstance(spec, IrSpec) else build_binary(spec)
        except Exception as error:
            reply = describe_error(error)
        pool.send(reply)


if __name__ == "__main__":
    serve_forks(socket.socket(fileno=sys.stdin.fileno()))
