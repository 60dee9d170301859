"""An engine loads a JSON object from each batch size to its config."""

import filecmp
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tilewright._core.errors import ArgumentError
from tilewright._core.files import exclusively, read_bytes
from tilewright._core.store.folder import UNREADABLE, write_whole
from tilewright._engines.space import Config

VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
MAX_BYTES = 2**20


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write to {folder}: {error.strerror}") from None


def write(
    paths: Sequence[Path],
    tuned: Mapping[int, Config],
    engines: Mapping[int, Config],
    needs_down: bool = False,
) -> list[Path]:
    """Write the tuned configs to the first path, and any for the down projection to the second.

    Other batch sizes keep what the file has, or else get the `engines` own: an engine takes the
    nearest size in a file, however far off. If it `needs_down`, the engine ships such a file.
    """
    with _writing(paths[0]), exclusively(paths[0]):
        ups, old_downs = _read(paths[0]), _read(paths[1]) if paths[1:] else {}
        kept = {size: c | {"down": old_downs.get(size, c)} for size, c in ups.items()}
        configs = dict(sorted({**engines, **kept, **tuned}.items()))
        ups = {size: {k: v for k, v in c.items() if k != "down"} for size, c in configs.items()}
        downs = {size: config.get("down", ups[size]) for size, config in configs.items()}
        # Without a file of its own, the down projection takes the other's configs.
        written = list(paths if downs != ups or old_downs or needs_down else paths[:1])
        for path, contents in zip(written, (ups, downs), strict=False):
            write_whole(path, json.dumps(contents, indent=4) + "\n")
    return written


def copy_shipped(shipped: Path, folder: Path) -> None:
    """Copy the engine's own files to a folder that hides them, except where that has its own."""
    for source in shipped.glob("configs/*/*.json"):
        if not (target := folder / source.relative_to(shipped)).exists():
            with _writing(target):
                write_whole(target, source.read_text())


def remove_copies(shipped: Path, folder: Path, names: Sequence[str]) -> None:
    """A copy is no file of the user's, whose configs a new one would have to keep."""
    for name in names:
        source, copy = shipped / name, folder / name
        if source.exists() and copy.exists() and filecmp.cmp(source, copy, shallow=False):
            copy.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    prepare(path.parent)
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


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
