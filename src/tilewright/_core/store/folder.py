"""A `Store` is a folder with one JSON file a key. A fault here costs a search, never a crash."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tilewright._core.files import lock, read_bytes
from tilewright._core.store.entry import Entry, NewerFormatError

logger = logging.getLogger("tilewright")

KERNELS_FOLDER = "kernels"  # holds a store for each of the users' kernels, by name
PLATFORMS_FILE = ".platforms"  # lets a key's counterparts on other cards be found without a scan
MAX_ENTRY_BYTES = 64 * 2**20
ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.json")
ENTRY_START = b'{"format": 0, "key": {"op": '  # with any digit
UNREADABLE = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)


def cause_of(error: Exception) -> str:
    """A KeyError alone would give only the field's name."""
    return f"it has no field {error}" if isinstance(error, KeyError) else str(error)


def read_entry(path: Path) -> Entry:
    """This raises one of UNREADABLE unless the file is a whole entry, under its own key."""
    entry = Entry.from_json(json.loads(read_bytes(path, MAX_ENTRY_BYTES)))
    if path.name != _file_name(entry.key):
        raise ValueError("it belongs to another key")
    return entry


def began_as_an_entry(path: Path) -> bool:
    """Whether a file that cannot be read is one of ours. Others name files by digests too."""
    with suppress(OSError), open(path, "rb") as file:
        start = re.sub(rb"\d", b"0", file.read(len(ENTRY_START)))
        return bool(start) and ENTRY_START.startswith(start)
    return False


def key_in(text: bytes) -> dict[str, Any]:
    """Parse only the key of an entry's JSON, which is a small part of it."""
    start = text.index(b"{", text.index(b'"key"'))
    key: dict[str, Any] = json.JSONDecoder().raw_decode(text[start:].decode())[0]
    return key


def write_whole(path: Path, text: str) -> None:
    """A rename publishes the file, so that no reader sees part of it."""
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


def folder_of(kernel: str) -> str:
    """The folder of a user's kernel lies inside the store, whatever the kernel's name."""
    return f"{KERNELS_FOLDER}/" + (re.sub(r"\W", "_", kernel, flags=re.ASCII)[:150] or "_")


def entry_id(key: dict[str, Any]) -> str:
    """The id is the path of the entry's file in a store, without the suffix."""
    name = _file_name(key).removesuffix(".json")
    return f"{folder_of(str(key.get('kernel')))}/{name}" if key.get("op") == "kernel" else name


def platform_of(key: dict[str, Any]) -> dict[str, Any]:
    return {name: key.get(name) for name in ("device", "triton", "torch")}


def holds_on(key: dict[str, Any], platform: dict[str, Any]) -> bool:
    """Whether a result is for this card and these builds. A user's kernel's is for any torch."""
    for_any_torch = key.get("op") == "kernel" and "torch" not in key
    named = platform.keys() - {"torch"} if for_any_torch else platform.keys()
    return all(key.get(name) == platform[name] for name in named)


def call_of(key: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in key["arguments"].items())
    return f"{key['kernel']}({arguments})"


def card_name(key: dict[str, Any]) -> str:
    card = key.get("device")
    return str(card.get("name") if isinstance(card, dict) else card)


def builds_of(key: dict[str, Any]) -> str:
    return f"Triton {key.get('triton')}" + (f", torch {key['torch']}" if "torch" in key else "")


class Store:
    def __init__(self, folder: Path, persists: bool = True) -> None:
        """Unless it `persists`, it never touches the disk."""
        self.folder = folder
        self.persists = persists
        self._unsaved: dict[Path, Entry] = {}
        self._warned: set[Path] = set()

    def paths(self) -> list[Path]:
        return sorted(p for p in self.folder.glob("*.json") if ENTRY_NAME.fullmatch(p.name))

    def is_empty(self) -> bool:
        """Whether it holds nothing. Finding that out takes no longer for a large store."""
        with suppress(OSError), os.scandir(self.folder) as files:
            if any(ENTRY_NAME.fullmatch(file.name) for file in files):
                return False
        return not self._unsaved

    def path(self, key: dict[str, Any]) -> Path:
        return self.folder / _file_name(key)

    def entries(self) -> Iterator[Entry]:
        """Unreadable ones are left out."""
        yield from list(self._unsaved.values())
        for path in self.paths() if self.persists else ():
            with suppress(*UNREADABLE):
                yield read_entry(path)

    def stored_keys(self) -> Iterator[dict[str, Any]]:
        """List the keys, far faster than `entries`. Some may turn out not to load."""
        yield from [entry.key for entry in list(self._unsaved.values())]
        for path in self.paths() if self.persists else ():
            with suppress(*UNREADABLE):
                yield key_in(read_bytes(path, MAX_ENTRY_BYTES))

    def load(self, key: dict[str, Any]) -> Entry:
        """The entry is empty if there is no usable one."""
        return self._read(key)[0]

    def ships(self, key: dict[str, Any]) -> bool:
        """The answer is yes if a bundle holds this key."""
        return False

    def platforms(self) -> list[Any]:
        """The ops have results for these cards and builds."""
        try:
            return list(json.loads(read_bytes(self.folder / PLATFORMS_FILE, MAX_ENTRY_BYTES)))
        except UNREADABLE:
            return []

    def counterparts(self, key: dict[str, Any]) -> list[Entry]:
        """These are the same problem's results on other cards and builds."""
        others = (key | platform_of(p) for p in self.platforms() if isinstance(p, dict))
        keys = {_file_name(other): other for other in others if other != key}
        return [entry for entry in map(self.load, keys.values()) if entry.winners]

    def is_saved(self, key: dict[str, Any]) -> bool:
        """The answer is no if the last update could not be written."""
        return self.path(key) not in self._unsaved

    def update(
        self, key: dict[str, Any], change: Callable[[Entry], Entry], publishes: bool = True
    ) -> Entry:
        """`change` gets what is stored right now, so that writers build on one another.

        Unless it `publishes`, the entry lasts only as long as this process.
        """
        path = self.path(key)
        with self._lock():
            stored, replaceable = self._read(key)
            entry = self._unsaved[path] = change(stored)
            if publishes and replaceable and self._publish(path, entry):
                del self._unsaved[path]
        return entry

    def forget(self, key: dict[str, Any]) -> None:
        """Drop an entry that is held only in memory."""
        self._unsaved.pop(self.path(key), None)

    def _read(self, key: dict[str, Any]) -> tuple[Entry, bool]:
        path = self.path(key)
        entry, replaceable = Entry(key), self.persists
        try:
            if self.persists:
                entry = read_entry(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except UNREADABLE as error:
            self._warn_once(path, f"ignoring the stored result {path}: {error!r}")
            # A file that someone else can read is theirs to keep.
            replaceable = not isinstance(error, NewerFormatError | OSError)
        return self._unsaved.get(path, entry), replaceable

    def _publish(self, path: Path, entry: Entry) -> bool:
        try:
            write_whole(path, json.dumps(entry.to_json()) + "\n")
            if "problem" in entry.key:
                platform, known = platform_of(entry.key), Store.platforms(self)
                if platform not in known:
                    write_whole(self.folder / PLATFORMS_FILE, json.dumps([*known, platform]))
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
                    lock(stack.enter_context(open(self.folder / ".lock", "a")))
            yield

    def _warn_once(self, subject: Path, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning(message)
