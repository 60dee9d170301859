"""A whole store, with its kernels' folders: listing it, shipping it and merging into it."""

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

from tilewright._core.bundle import Bundle, entry_line, header_line
from tilewright._core.errors import ArgumentError
from tilewright._core.record import Record
from tilewright._core.store import (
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


def entries(root: Path) -> dict[str, Path]:
    """By id, in order."""
    paths = (path for folder in folders(root) for path in Store(folder).entries())
    return dict(sorted((str(path.relative_to(root))[: -len(".json")], path) for path in paths))


def records(source: Path) -> Iterator[Record]:
    """Of a store or a bundle, one at a time. A store's damaged files are passed over."""
    if source.is_file():
        yield from Bundle(source)
        return
    for path in entries(source).values():
        try:
            yield read_entry(path)
        except UNREADABLE as error:
            logger.warning("passing over %s: %r", path, error)


def merge(root: Path, incoming: Iterable[Record]) -> int:
    """The newcomers' winners replace those of the same scope; no trial is lost. Counts changes."""
    changed, stores = 0, dict[str, Store]()
    for record in incoming:
        shelf = entry_id(record.key).rpartition("/")[0]
        store = stores.setdefault(shelf, Store(root / shelf))
        if (stored := store.load(record.key)).overlaid(record) != stored:
            store.update(record.key, lambda latest, record=record: latest.overlaid(record))  # type: ignore[misc]
            if not store.is_saved(record.key):
                raise ArgumentError(f"cannot write {store.path(record.key)}")
            changed += 1
    return changed


def export(root: Path, target: Path, wanted: Callable[[Record], bool]) -> int:
    """Keeps what `target` holds already, if it exists. Gives the number of entries."""
    earlier: Iterable[Record | None] = ()
    if target.exists() and (target.is_dir() or target.stat().st_size):
        bundle = Bundle(target)
        earlier = map(bundle.find, sorted(bundle.offsets))
    ours = (record for record in records(root) if record.winners and wanted(record))
    named = [((entry_id(r.key), r) for r in side if r) for side in (earlier, ours)]
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    count, last, platforms = 0, None, dict[str, Any]()
    try:
        with open(draft, "wb") as file, TemporaryFile(dir=draft.parent) as body:
            for name, pairs in groupby(heapq.merge(*named, key=_first), key=_first):
                versions = [record for _, record in pairs]
                body.write(entry_line(reduce(Record.overlaid, versions)))
                platform = platform_of(versions[0].key)
                platforms[json.dumps(platform, sort_keys=True)] = platform
                count, last = count + 1, name
            file.write(header_line(map(platforms.__getitem__, sorted(platforms)), count, last))
            body.seek(0)
            copyfileobj(body, file)
        draft.replace(target)
    except OSError as error:
        raise ArgumentError(f"cannot write to {target}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
    return count


def _first(pair: tuple[str, Record]) -> str:
    return pair[0]
