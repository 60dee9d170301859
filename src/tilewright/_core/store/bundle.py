"""A bundle is one file of JSON Lines, and is only ever data (see docs/store.md)."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from operator import index
from pathlib import Path
from typing import Any, BinaryIO

from tilewright._core.errors import ArgumentError
from tilewright._core.log import warn_once
from tilewright._core.settings import Settings
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import (
    MAX_ENTRY_BYTES,
    UNREADABLE,
    Store,
    cause_of,
    entry_id,
    folder_of,
    key_in,
)

FORMAT = 1
MAX_LINE_BYTES = MAX_ENTRY_BYTES
MAX_BYTES = 2**30
LEAD = b'{"id":"'


def header_line(platforms: Iterable[dict[str, Any]], count: int, last: str | None) -> bytes:
    """The number of entries and the last one's id show whether the file has been cut short."""
    ends = {"entries": count, "last": last}
    return _line({"tilewright_bundle": FORMAT, "platforms": list(platforms), **ends})


def entry_line(entry: Entry) -> bytes:
    return _line({"id": entry_id(entry.key), **entry.to_json()})


def _line(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


class Bundle:
    """Whatever is wrong with the file raises ArgumentError, which names the line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                header, self._start = json.loads(file.readline(MAX_LINE_BYTES)), file.tell()
            version, self.platforms = header["tilewright_bundle"], list(header["platforms"])
            # Both are optional, so that a header can be written by hand.
            self._count, last = index(header.get("entries", 0)), header.get("last")
        except OSError as error:
            raise ArgumentError(f"cannot read the bundle {path}: {error.strerror}") from None
        except UNREADABLE:
            raise ArgumentError(f"{path} is not a bundle: `cache export` writes those") from None
        if version != FORMAT:
            raise ArgumentError(f"{path} has format {version!r}; this release reads {FORMAT}")
        if size > MAX_BYTES:
            raise ArgumentError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
        if last is not None and self._line_of(str(last)) is None:
            deque(self, maxlen=0)  # a damaged line is the better thing to name
            raise self._cut_short(f"its last entry, {str(last)[:200]!r}, is missing")

    def __iter__(self) -> Iterator[Entry]:
        for number, _, line in self._lines():
            yield self._parse(line, f"line {number}")

    def find(self, name: str) -> Entry | None:
        line = self._line_of(name)
        return None if line is None else self._parse(line, f"entry {name}")

    def keys_of(self, names: Iterable[str]) -> Iterator[dict[str, Any]]:
        with open(self.path, "rb") as file:
            for name in names:
                file.seek(self.offsets[name])
                with suppress(*UNREADABLE):  # whoever loads the entry is told
                    yield key_in(file.readline(MAX_LINE_BYTES))

    def _line_of(self, name: str) -> bytes | None:
        """Bisection finds it, so that a large bundle costs nothing at start-up."""
        if "offsets" in vars(self) and name not in self.offsets:  # as for each size in a bucket
            return None
        with open(self.path, "rb") as file:
            if _id_of(line := self._bisect(file, name)) == name:
                return line
            if name not in self.offsets:  # a merge may have left the lines out of order
                return None
            file.seek(self.offsets[name])
            return file.readline(MAX_LINE_BYTES)

    @cached_property
    def offsets(self) -> dict[str, int]:
        return {
            _id_of(line) or entry_id(self._parse(line, f"line {number}").key): offset
            for number, offset, line in self._lines()
        }

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        with open(self.path, "rb") as file:
            offset, count = file.seek(self._start), 0
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 2):
                if len(line) == MAX_LINE_BYTES:
                    limit = f"the limit of {MAX_LINE_BYTES >> 20} MiB"
                    raise ArgumentError(f"{self.path}, line {number}, is longer than {limit}")
                if line.strip():
                    yield number, offset, line
                    count += 1
                offset += len(line)
        if count < self._count:  # a merge may well have added some
            raise self._cut_short(f"it has {count} of the {self._count} entries that line 1 states")

    def _cut_short(self, sign: str) -> ArgumentError:
        return ArgumentError(f"{self.path} has been cut short: {sign}")

    def _bisect(self, file: BinaryIO, name: str) -> bytes:
        def line_from(offset: int) -> bytes:
            file.seek(offset - 1)
            file.readline(MAX_LINE_BYTES)
            return file.readline(MAX_LINE_BYTES)

        low, high = self._start, file.seek(0, os.SEEK_END)
        while low < high:
            middle = (low + high) // 2
            is_before = "" < _id_of(line_from(middle)) < name
            low, high = (middle + 1, high) if is_before else (low, middle)
        return line_from(low)

    def _parse(self, line: bytes, place: str) -> Entry:
        try:
            data = json.loads(line)
            entry = Entry.from_json(data)
            if data["id"] != entry_id(entry.key):
                raise ValueError("its id is not that of its key")
        except UNREADABLE as error:
            raise ArgumentError(
                f"{self.path}, {place}, cannot be read: {cause_of(error)}"
            ) from None
        return entry


def _id_of(line: bytes) -> str:
    """The id is empty for a line that is not as it was written."""
    end = line.find(b'"', len(LEAD))
    return line[len(LEAD) : end].decode("ascii", "replace") if line.startswith(LEAD) else ""


class BundledStore(Store):
    """Bundles overrule the folder, so that all who have them choose alike. None is ever written."""

    def __init__(
        self,
        root: Path,
        subfolder: str,
        bundles: tuple[Bundle, ...],
        hides_folder: bool,
        survives_faults: bool,
    ) -> None:
        """The first of the `bundles` that holds a key decides it."""
        super().__init__(root / subfolder)
        self._subfolder, self._bundles = subfolder, bundles
        self._hides_folder, self._survives_faults = hides_folder, survives_faults
        self._find = lru_cache(256)(Bundle.find)  # each new size asks for its bucket again

    def load(self, key: dict[str, Any]) -> Entry:
        shipped = self._shipped(entry_id(key))
        if shipped is None:
            return super().load(key)
        return shipped if self._hides_folder else super().load(key).overlaid(shipped)

    def entries(self) -> Iterator[Entry]:
        yield from super().entries()
        names = dict.fromkeys(name for bundle in self._bundles for name in self._names(bundle))
        yield from filter(None, map(self._shipped, names))

    def stored_keys(self) -> Iterator[dict[str, Any]]:
        yield from super().stored_keys()
        for bundle in self._bundles:
            if names := self._names(bundle):
                yield from bundle.keys_of(names)

    def is_empty(self) -> bool:
        return False

    def ships(self, key: dict[str, Any]) -> bool:
        return self._shipped(entry_id(key)) is not None

    def platforms(self) -> list[Any]:
        return super().platforms() + [each for b in self._bundles for each in b.platforms]

    def _names(self, bundle: Bundle) -> list[str]:
        with _reading(self._survives_faults):
            return [n for n in bundle.offsets if n.rpartition("/")[0] == self._subfolder]
        return []

    def _shipped(self, name: str) -> Entry | None:
        for bundle in self._bundles:
            with _reading(self._survives_faults):
                if entry := self._find(bundle, name):
                    return entry
        return None


def open_store(
    config: Settings, kernel: str | None, *, hides_folder: bool, survives_faults: bool
) -> Store:
    """Open the store of the ops, or of one of the users' kernels.

    hides_folder: for a key that the bundle has, the folder's entry is not read at all.
    survives_faults: a fault of the bundle gives one warning and no results, and does not raise.
    """
    subfolder = "" if kernel is None else folder_of(kernel)
    bundles = []
    for path in config.bundle:
        with _reading(survives_faults):
            bundles.append(open_bundle(path))
    if bundles:
        return _bundled(config.store, subfolder, tuple(bundles), hides_folder, survives_faults)
    return _plain(config.store / subfolder)


def open_bundle(path: Path) -> Bundle:
    try:
        status = os.stat(path)
    except OSError as error:
        raise ArgumentError(f"cannot read the bundle {path}: {error.strerror}") from None
    return _opened(path, (status.st_ino, status.st_mtime_ns))


@contextmanager
def _reading(survives_faults: bool) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        if not survives_faults:
            raise
        warn_once(f"{error}; serving without it")


_plain, _bundled = lru_cache(None)(Store), lru_cache(None)(BundledStore)


@lru_cache(maxsize=64)
def _opened(path: Path, version: object) -> Bundle:
    return Bundle(path)
