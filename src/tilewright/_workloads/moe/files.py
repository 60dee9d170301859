"""An engine loads a JSON object from each batch size to its config."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilewright._core.errors import ArgumentError
from tilewright._core.files import read_bytes
from tilewright._core.store.folder import UNREADABLE, write_whole
from tilewright._workloads.moe.space import Config

VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
MAX_BYTES = 2**20


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write to {folder}: {error.strerror}") from None


def write(
    paths: Sequence[Path], tuned: Mapping[int, Config], engines: Mapping[int, Config]
) -> list[Path]:
    """Other batch sizes keep what the file has, or else get the `engines` own: an engine takes the
    nearest size in a file, however far off. A second path is for the down projection.
    """
    ups, old_downs = _read(paths[0]), _read(paths[1]) if paths[1:] else {}
    kept = {size: c | {"down": old_downs.get(size, c)} for size, c in ups.items()}
    configs = dict(sorted({**engines, **kept, **tuned}.items()))
    ups = {size: {k: v for k, v in c.items() if k != "down"} for size, c in configs.items()}
    downs = {size: config.get("down", ups[size]) for size, config in configs.items()}
    # Without a file of its own, the down projection takes the other's configs.
    written = list(paths if downs != ups or old_downs else paths[:1])
    for path, contents in zip(written, (ups, downs), strict=False):
        prepare(path.parent)
        try:
            write_whole(path, json.dumps(contents, indent=4) + "\n")
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    return written


def _read(path: Path) -> dict[int, Config]:
    try:
        document = dict(json.loads(read_bytes(path, MAX_BYTES)))
        return {int(size): dict(c) for size, c in document.items() if size != "triton_version"}
    except FileNotFoundError:
        return {}
    except UNREADABLE as error:
        raise ArgumentError(
            f"{path} is not a file of configs ({error}). Move it away and run this again; "
            "what was measured is kept"
        ) from None
