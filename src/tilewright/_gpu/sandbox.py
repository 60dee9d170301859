"""A sandbox is a forked copy of this process that reports back, and should change nothing else.

It guards against accidents in code that does not expect to run twice, not against malice.
"""

import ctypes
import gc
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tilewright._core.patches import FIRST_FORK_HOOK

Send = Callable[[Any], None]

LIMIT_S = 30
LIMIT_BYTES = 2**30  # that it does not share with this process
POLL_S = 0.1
PROT_READ = PR_SET_PDEATHSIG = 1
# These are Python's audit events: the families that act on the world, and their harmless members.
REFUSED = ("os.", "shutil.", "socket.", "sqlite3.", "subprocess.")
HARMLESS = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv")

_forking = threading.local()  # has a `pipe` and a `parent` while this thread makes a sandbox


@cache
def can_confine() -> bool:
    """Put our at-fork hook ahead of the libraries', which would else run before it."""
    os.register_at_fork(after_in_child=_confine_if_sandbox)
    with FIRST_FORK_HOOK.guard():
        # Python shows its list of hooks to the garbage collector alone.
        (hooks,) = (found for found in gc.get_referrers(_confine_if_sandbox) if type(found) is list)
        hooks.insert(0, hooks.pop(hooks.index(_confine_if_sandbox)))
    return FIRST_FORK_HOOK.fault is None


def in_sandbox(work: Callable[[Send], Any]) -> Iterator[Any]:
    """This forks at once. The result yields what `work` sends, until it ends for any reason."""
    if not can_confine():
        return iter(())
    ours, theirs = Pipe(duplex=False)
    with theirs, warnings.catch_warnings():
        # Python warns that another thread's lock may hang the child, which then runs out of time.
        warnings.simplefilter("ignore")
        _forking.pipe, _forking.parent = theirs.fileno(), os.getpid()
        try:
            pid = os.fork()
        finally:
            del _forking.pipe
        if pid:
            return _messages(ours, _Warden(pid))
        try:
            work(theirs.send)
        finally:
            os._exit(0)


class _Warden(threading.Thread):
    """Kills the sandbox, and all that it has started, once it is done or past a limit."""

    def __init__(self, pid: int) -> None:
        super().__init__(name="tilewright", daemon=True)
        self._pid, self.is_done = pid, threading.Event()
        self.start()

    def run(self) -> None:
        deadline = time.monotonic() + LIMIT_S
        while not self.is_done.wait(POLL_S):
            if time.monotonic() > deadline or self._copied_bytes() > LIMIT_BYTES:
                break
        for kill in (os.killpg, os.kill):  # it may have yet to make its group
            with suppress(OSError):
                kill(self._pid, signal.SIGKILL)
        with suppress(ChildProcessError):  # the program may collect every child itself
            os.waitpid(self._pid, 0)

    def _copied_bytes(self) -> int:
        """A page becomes the fork's own when either side writes to it."""
        with suppress(OSError, IndexError):
            summary = Path(f"/proc/{self._pid}/smaps_rollup").read_text()
            return 1024 * int(re.findall(r"Private_Dirty: +(\d+)", summary)[0])
        return 0


def _messages(pipe: Connection, warden: _Warden) -> Iterator[Any]:
    try:
        with pipe, suppress(EOFError, OSError):
            while True:
                yield pipe.recv()
    finally:
        warden.is_done.set()
        warden.join()


def _confine_if_sandbox() -> None:
    if hasattr(_forking, "pipe"):
        try:
            _confine(_forking.pipe, _forking.parent)
        except BaseException:
            os._exit(1)  # Python would print the error and go on


def _confine(pipe: int, parent: int) -> None:
    gc.disable()  # the parent's garbage may own files
    libc = ctypes.CDLL(None)
    os.setpgid(0, 0)
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        libc.signal(number, libc._exit)  # a write to shared memory must leave no core dump
    nowhere = os.open(os.devnull, os.O_RDWR)
    # They stay open, so that a number that some object still holds is never given out again.
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {pipe, nowhere}:
        os.dup2(nowhere, descriptor)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions[1::2] == b"ws":  # writable and shared
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), PROT_READ)
    sys.addaudithook(_refuse_side_effects)


def _refuse_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    if writes or (event.startswith(REFUSED) and event not in HARMLESS):
        raise PermissionError(f"{event} is refused in tilewright's sandbox")
