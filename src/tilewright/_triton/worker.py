"""The fork server starts the compile workers.

Triton is imported once, here. A worker then starts in milliseconds, so ending one in the middle of
a compilation that is no longer wanted costs next to nothing.
"""

import importlib
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tilewright._core.compilation import Failure, IrSpec, Loss
from tilewright._core.frames import with_room
from tilewright._core.launch import KernelSpec
from tilewright._core.patches import GLUON, PATCHES, PTX_REWRITING
from tilewright._core.trial import PatchError
from tilewright._triton.compiler import build_binary, describe_error

NICENESS = 5  # the process that waits for us has timing and a C compiler to run

# By name, as Triton wraps what a kernel raises in an error of its own.
CHANGED_API = re.compile(r"\b(Attribute|Import|ModuleNotFound|Name|Type)Error\b")
MALFORMED_PTX = re.compile(r"ptxas .*, line \d+; (error|fatal)")


def serve_forks(control: socket.socket) -> NoReturn:
    """ "start MODULE", sent with two descriptors, gets a pid back. "stop PID" gets a status."""
    scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="tilewright-")
    workers = set()
    try:
        with suppress(Exception):  # the jobs that need it will say what is wrong
            importlib.import_module("tilewright._triton.from_ir").warm_up()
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
    if module.startswith("tilewright."):  # the server takes no one else's code
        with suppress(Exception):  # the job will meet it again, and report it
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
        with_room(lambda: _serve(Connection(descriptors[0])))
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
        reply = _from_ir(spec, ask) if isinstance(spec, IrSpec) else _from_source(spec)
        for patch in PATCHES.values():
            if patch.fault:
                pool.send(Loss(patch.name, patch.fault))
        pool.send(reply)


def _from_ir(spec: IrSpec, ask: Callable[[object], bool]) -> object:
    try:
        from tilewright._triton.from_ir import build_cache_entry

        return build_cache_entry(spec, ask)
    except Exception as error:
        reason = describe_error(error)
        return Failure(reason, bool(CHANGED_API.search(reason)) or "Parse MLIR" in reason)


def _from_source(spec: KernelSpec) -> object:
    try:
        return build_binary(spec)
    except Exception as error:
        reason, patch = describe_error(error), None
        story = "".join(traceback.format_exception(error)).lower()
        if isinstance(error, PatchError) or ("rewriting" in story and MALFORMED_PTX.search(story)):
            patch = PTX_REWRITING
        elif "gluon" in story and (change := CHANGED_API.search(reason)):
            patch, reason = GLUON, reason[change.start() :]
        if patch:
            patch.lose(reason)
        return Failure(reason, patch is not None)


if __name__ == "__main__":
    serve_forks(socket.socket(fileno=sys.stdin.fileno()))
