"""These read and lock files that other processes, hosts and people also write."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


class TooLargeError(ValueError):
    pass


def read_at_most(file: IO[bytes] | Any, limit_bytes: int) -> bytes:
    """This raises TooLargeError before it has read much more."""
    pieces, room = [], limit_bytes + 1
    while room and (piece := file.read(min(room, 2**20))):  # one read would allocate the limit
        pieces.append(piece)
        room -= len(piece)
    if not room:
        raise TooLargeError(f"it is larger than the limit of {limit_bytes >> 20} MiB")
    return b"".join(pieces)


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    with open(path, "rb") as file:
        return read_at_most(file, limit_bytes)


def lock(file: IO[Any] | int) -> None:
    """The file must be open for writing. It is held until closed, where the file system can."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Hold off others who read, change and replace `path`, by a file beside it for the while."""
    beside = path.with_name(f".{path.name}.lock")
    while True:
        with open(beside, "a") as file:
            lock(file)
            if not _is_at(beside, file):  # its last holder has removed it
                continue
            try:
                yield
            finally:
                beside.unlink(missing_ok=True)
            return


def _is_at(path: Path, file: IO[Any]) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def try_lock(file: IO[Any]) -> bool:
    """This is `lock` with no wait. Where the file system has no locks, everyone gets it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_locked(file: IO[Any]) -> bool:
    """The answer is no where the file system has no locks. NFS gives a reader only a shared one."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
