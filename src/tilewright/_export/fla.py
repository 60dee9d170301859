"""Writes the folder that flash-linear-attention's own loader reads: a JSON file for each kernel."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._core.files import read_bytes
from tilewright._core.store.folder import UNREADABLE, write_whole
from tilewright._core.trial import Candidate
from tilewright._export.selection import Kernel, Row, keywords_of

MAX_BYTES = 2**24
DEFAULTS = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None, "ir_override": None}


def obstacle(kernel: Kernel) -> str | None:
    if "pre_hook" in kernel.needs:
        return "its configs have a pre_hook, which fla's loader drops"
    return None if kernel.name.isidentifier() else "its name is not a kernel's"


def write(kernels: list[Kernel], folder: Path) -> None:
    """Write the files. One that is there keeps its other keys."""
    cards = sorted({row.card for kernel in kernels for row in kernel.rows})
    if len(cards) > 1:
        raise ArgumentError(
            f"a folder of fla's is for one card: choose {' or '.join(cards)} with --match"
        )
    paths = [folder / f"{kernel.name}.json" for kernel in kernels]
    documents = [_document(kernel, path) for kernel, path in zip(kernels, paths, strict=True)]
    folder.mkdir(parents=True, exist_ok=True)
    for path, document in zip(paths, documents, strict=True):
        write_whole(path, json.dumps(document, indent=2) + "\n")


def _document(kernel: Kernel, path: Path) -> dict[str, Any]:
    earlier = _read(path) if path.exists() else {}
    ((commonest, _),) = Counter(row.config for row in kernel.rows).most_common(1)
    return earlier | {
        "kernel_name": kernel.name,
        "triton_version": kernel.rows[0].triton,
        "autotune_entries": (earlier.get("autotune_entries") or {})
        | dict(map(_entry, kernel.rows)),
        "default_config": _config(commonest),
    }


def _entry(row: Row) -> tuple[str, dict[str, Any]]:
    """fla finds an entry by the MD5 of Triton's key, as compact JSON."""
    key = [*row.arguments.values(), *row.dtypes.values()]
    text = json.dumps(key, separators=(",", ":"))
    name = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
    return name, {"autotune_key": key, "config": _config(row.config)}


def _config(candidate: Candidate) -> dict[str, Any]:
    keywords = keywords_of(candidate)
    options = {name: keywords.pop(name, default) for name, default in DEFAULTS.items()}
    return {"kwargs": keywords, **options}


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_bytes(path, MAX_BYTES))
        if not isinstance(document, dict):
            raise TypeError("it is no JSON object")
        if not isinstance(document.get("autotune_entries"), dict | None):
            raise TypeError("its autotune_entries is no JSON object")
    except UNREADABLE as error:
        raise ArgumentError(f"cannot add to {path}, which is left as it was: {error}") from None
    return document
