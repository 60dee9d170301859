"""Of a host's processes that miss on one key, one searches while the others wait for its result.

A file lock decides, so no process has to come, and one that dies hands the turn on at once.
"""

import hashlib
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tilewright._core.files import is_locked, lock, try_lock
from tilewright._core.store.journal import Journal

POLL_S = 0.02
# A search that has launched nothing for this long may be stopped, or hung in a kernel.
STALL_S = 20.0


@contextmanager
def turn_to_search(entry: Path | None) -> Iterator[Callable[[], int]]:
    """Wait for any other search of the entry, and yield a function that counts those who wait."""
    if entry is None:
        yield lambda: 0
        return
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    path = entry.with_suffix(f".{host}.turn")
    with ExitStack() as held:
        with suppress(OSError):  # the store has warned, or will
            path.parent.mkdir(parents=True, exist_ok=True)
            if not _take(path, held):
                _wait(path, Journal(entry), held)
        yield lambda: _count_waiting(path)


def _take(path: Path, held: ExitStack) -> bool:
    with ExitStack() as attempt:
        if not try_lock(attempt.enter_context(open(path, "a"))):
            return False
        attempt.callback(_remove, path)
        held.enter_context(attempt.pop_all())
    return True


def _wait(path: Path, journal: Journal, held: ExitStack) -> None:
    """If the search stalls, this process goes on without the turn."""
    with open(note := path.with_suffix(f".{uuid.uuid4().hex}.waiting"), "a") as file:
        try:
            lock(file)
            written_bytes, since_s = -1, 0.0
            while not _take(path, held):
                if (now_bytes := journal.written_bytes()) != written_bytes:
                    written_bytes, since_s = now_bytes, time.monotonic()
                elif time.monotonic() - since_s > STALL_S:
                    return
                time.sleep(POLL_S)
        finally:
            _remove(note)


def _count_waiting(path: Path) -> int:
    count = 0
    for note in path.parent.glob(f"{path.stem}.*.waiting"):
        with suppress(OSError), open(note) as file:
            count += is_locked(file)
    return count


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
