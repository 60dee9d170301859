"""Tells which results of a user's kernel are from before an edit to it.

Two kernels may share a name, and an edit may be taken back. So an entry lists the editions that
have used it, and a file beside the entries names, for each origin, the code that ran last.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tilewright._core.files import read_bytes
from tilewright._core.store.entry import Edition, Entry
from tilewright._core.store.folder import UNREADABLE, Store, entry_id, write_whole

MAX_BYTES = 64


def note_use(store: Store, entry: Entry, edition: Edition) -> None:
    """Record that this edition is the one that runs, and that the entry serves it."""
    if edition not in entry.editions and not store.ships(entry.key):
        store.update(entry.key, Entry(entry.key, editions=frozenset([edition])).overlaid)
    if _latest(store.folder, edition.origin) != edition.code:
        with suppress(OSError):  # the store has warned, or has nothing to go out of date
            write_whole(_path(store.folder, edition.origin), edition.code)


def forget_others(folder: Path, imported: Entry) -> None:
    """An imported edition may be newer than the one that last ran here, or older."""
    for origin, code in imported.editions:
        if _latest(folder, origin) not in (None, code):
            with suppress(OSError):
                _path(folder, origin).unlink()


def is_outdated(root: Path, entry: Entry) -> bool:
    """Whether all the code that has used the entry has since run in another form."""
    folder = (root / entry_id(entry.key)).parent
    return bool(entry.editions) and all(
        _latest(folder, origin) not in (None, code) for origin, code in entry.editions
    )


def replaced_by(root: Path, stored: Iterable[Entry]) -> Callable[[Entry], bool]:
    """Make a test of whether an entry is outdated, and one of these is for the same call."""
    heirs = {
        (_call(entry), origin)
        for entry in stored
        if not is_outdated(root, entry)
        for origin, _ in entry.editions
    }
    return lambda entry: (
        all((_call(entry), origin) in heirs for origin, _ in entry.editions)
        and is_outdated(root, entry)
    )


def _call(entry: Entry) -> str:
    return json.dumps(entry.key | {"source": None, "torch": None}, sort_keys=True)


def _latest(folder: Path, origin: str) -> str | None:
    with suppress(*UNREADABLE):
        return read_bytes(_path(folder, origin), MAX_BYTES).decode()
    return None


def _path(folder: Path, origin: str) -> Path:
    """The origin may have come from a bundle, so it is not trusted to be a name."""
    return folder / f".{origin.encode().hex()[:32]}.edition"
