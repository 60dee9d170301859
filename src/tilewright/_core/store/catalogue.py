"""These list, ship and merge into a whole store, with its kernels' folders."""

import heapq
import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import groupby
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._core.files import exclusively
from tilewright._core.store import editions
from tilewright._core.store.bundle import Bundle, entry_line, header_line
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import (
    KERNELS_FOLDER,
    UNREADABLE,
    Store,
    entry_id,
    platform_of,
    read_entry,
)

logger = logging.getLogger("tilewright")


def folders(root: Path) -> list[Path]:
    return [root, *sorted((root / KERNELS_FOLDER).glob("*"))]


def paths(root: Path) -> dict[str, Path]:
    found = (path for folder in folders(root) for path in Store(folder).paths())
    return dict(sorted((str(path.relative_to(root))[: -len(".json")], path) for path in found))


def entries(source: Path) -> Iterator[Entry]:
    """The source is a store or a bundle. A store's damaged files are passed over."""
    if source.is_file():
        yield from Bundle(source)
        return
    for path in paths(source).values():
        try:
            yield read_entry(path)
        except UNREADABLE as error:
            logger.warning("passing over %s: %r", path, error)


def merge(root: Path, incoming: Iterable[Entry]) -> int:
    """Incoming winners replace those of their scope, and no trial is lost. This counts changes."""
    changed, stores = 0, dict[str, Store]()
    for entry in incoming:
        subfolder = entry_id(entry.key).rpartition("/")[0]
        store = stores.setdefault(subfolder, Store(root / subfolder))
        if (stored := store.load(entry.key)).overlaid(entry) != stored:
            editions.forget_others(store.folder, entry)
            store.update(entry.key, lambda latest, entry=entry: latest.overlaid(entry))  # type: ignore[misc]
            if not store.is_saved(entry.key):
                raise ArgumentError(f"cannot write {store.path(entry.key)}")
            changed += 1
    return changed


def export(root: Path, target: Path, wanted: Callable[[Entry], bool]) -> int:
    """Add the store's results to a bundle, and count all that it then holds.

    What it held is kept, unless an edit to a kernel has put another result in its place.
    """
    target = target.resolve()  # or the rename would replace a link
    try:
        with exclusively(target):
            return _write(target, _joined(root, target, wanted))
    except OSError as error:
        raise ArgumentError(f"cannot write to {target}: {error.strerror}") from None


def replaced_in(root: Path, wanted: Callable[[Entry], bool] = bool) -> Callable[[Entry], bool]:
    """Make a test of whether the store holds, for an edited kernel, what replaces an entry."""
    kernels = (entry for folder in folders(root)[1:] for entry in Store(folder).entries())
    return editions.replaced_by(root, (e for e in kernels if e.winners and wanted(e)))


def _joined(root: Path, target: Path, wanted: Callable[[Entry], bool]) -> Iterator[Entry]:
    earlier: Iterable[Entry | None] = ()
    if target.exists() and (target.is_dir() or target.stat().st_size):
        bundle = Bundle(target)
        earlier = map(bundle.find, sorted(bundle.offsets))
    ours = (entry for entry in entries(root) if entry.winners and wanted(entry))
    named = [((entry_id(r.key), r) for r in side if r) for side in (earlier, ours)]
    is_replaced = replaced_in(root, wanted)
    for _, pairs in groupby(heapq.merge(*named, key=_first), key=_first):
        if not is_replaced(entry := reduce(Entry.overlaid, [entry for _, entry in pairs])):
            yield entry


def _write(target: Path, contents: Iterable[Entry]) -> int:
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    count, last, platforms = 0, None, dict[str, Any]()
    try:
        with open(draft, "wb") as file, TemporaryFile(dir=draft.parent) as body:
            for entry in contents:
                body.write(entry_line(entry))
                platform = platform_of(entry.key)
                platforms[json.dumps(platform, sort_keys=True)] = platform
                count, last = count + 1, entry_id(entry.key)
            file.write(header_line(map(platforms.__getitem__, sorted(platforms)), count, last))
            body.seek(0)
            copyfileobj(body, file)
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()
    return count


def _first(pair: tuple[str, Entry]) -> str:
    return pair[0]
