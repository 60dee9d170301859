"""A sandbox is a forked copy of this process that reports back, and should change nothing else.

It guards against accidents in code that does not expect to run twice, not against malice.
"""

import ctypes
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

Send = Callable[[Any], None]

LIMIT_S = 30
PROT_READ, PR_SET_DUMPABLE = 1, 4
# These are Python's audit events: the families that act on the world, and their harmless members.
REFUSED = ("os.", "shutil.", "socket.", "sqlite3.", "subprocess.")
HARMLESS = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv")


def in_sandbox(work: Callable[[Send], Any]) -> Iterator[Any]:
    """This forks at once. The result yields what `work` sends, until it ends for any reason."""
    ours, theirs = Pipe(duplex=False)
    with theirs, warnings.catch_warnings():
        # Python warns that another thread's lock may hang the child, which then runs out of time.
        warnings.simplefilter("ignore")
        if pid := os.fork():
            return _messages(ours, pid)
        try:
            _confine(theirs.fileno())
            work(theirs.send)
        finally:
            os._exit(0)


def _messages(pipe: Connection, pid: int) -> Iterator[Any]:
    try:
        with pipe, suppress(EOFError, OSError):
            while True:
                yield pipe.recv()
    finally:
        with suppress(ChildProcessError):  # the program may collect every child itself
            os.waitpid(pid, 0)


def _confine(pipe: int) -> None:
    gc.disable()  # the parent's garbage may own files
    for number in signal.valid_signals():
        if number == signal.SIGALRM or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(LIMIT_S)
    nowhere = os.open(os.devnull, os.O_RDWR)
    # They stay open, so that a number that some object still holds is never given out again.
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {pipe, nowhere}:
        os.dup2(nowhere, descriptor)
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions[1::2] == b"ws":  # writable and shared
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), PROT_READ)
    libc.prctl(PR_SET_DUMPABLE, ctypes.c_ulong(0))  # a write there must leave no core dump
    sys.addaudithook(_refuse_side_effects)


def _refuse_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    if writes or (event.startswith(REFUSED) and event not in HARMLESS):
        raise PermissionError(f"{event} is refused in tilewright's sandbox")
