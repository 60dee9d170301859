"""Tuning results on disk: a JSON file a key. A fault here costs a search, never a crash."""

import fcntl
import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tilewright._core.record import NewerFormatError, Record

logger = logging.getLogger("tilewright")

KERNELS_FOLDER = "kernels"  # holds a store for each of the users' kernels, by name
UNREADABLE = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)


def read_entry(path: Path) -> Record:
    """Raises one of UNREADABLE unless the file is a whole record, filed under its own key."""
    record = Record.from_json(json.loads(path.read_bytes()))
    if path.name != _file_name(record.key):
        raise ValueError("it belongs to another key")
    return record


def write_whole(path: Path, text: str) -> None:
    """By a rename, so that no reader sees part of it."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise


def _file_name(key: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32] + ".json"


class Store:
    def __init__(self, folder: Path, persists: bool = True) -> None:
        """Unless it `persists`, it never touches the disk."""
        self.folder = folder
        self.persists = persists
        self._unsaved: dict[Path, Record] = {}
        self._warned: set[Path] = set()

    def entries(self) -> list[Path]:
        return sorted(self.folder.glob("?" * 32 + ".json"))

    def path(self, key: dict[str, Any]) -> Path:
        return self.folder / _file_name(key)

    def records(self, limit: int | None = None) -> Iterator[Record]:
        """Those that can be read; if there are more than `limit`, a sample of them."""
        yield from list(self._unsaved.values())
        for path in self.entries()[:limit] if self.persists else ():
            with suppress(*UNREADABLE):
                yield read_entry(path)

    def load(self, key: dict[str, Any]) -> Record:
        """An empty record if there is no usable one."""
        return self._read(key)[0]

    def update(self, key: dict[str, Any], change: Callable[[Record], Record]) -> Record:
        """Applies `change` to what is stored right now, so that writers build on one another."""
        path = self.path(key)
        with self._lock():
            stored, replaceable = self._read(key)
            record = self._unsaved[path] = change(stored)
            if replaceable and self._publish(path, record):
                del self._unsaved[path]
        return record

    def _read(self, key: dict[str, Any]) -> tuple[Record, bool]:
        path = self.path(key)
        record, replaceable = Record(key), self.persists
        try:
            if self.persists:
                record = read_entry(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except UNREADABLE as error:
            self._warn_once(path, f"ignoring the stored result {path}: {error!r}")
            # A file that someone else can read is theirs to keep.
            replaceable = not isinstance(error, NewerFormatError | OSError)
        return self._unsaved.get(path, record), replaceable

    def _publish(self, path: Path, record: Record) -> bool:
        try:
            write_whole(path, json.dumps(record.to_json()) + "\n")
        except OSError as error:
            self._warn_once(self.folder, f"results cannot be saved in {self.folder}: {error}")
            return False
        return True

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Where locks do not work, the rename alone still keeps every file whole.
            with suppress(OSError):
                if self.persists:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    lock = stack.enter_context(open(self.folder / ".lock", "a"))
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _warn_once(self, subject: Path, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning(message)
