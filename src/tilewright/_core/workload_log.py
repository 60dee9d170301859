"""Under `tilewright run --record`, each problem that a program meets is added to a workload."""

import atexit
import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.files import lock

logger = logging.getLogger("tilewright")

VARIABLE = "TILEWRIGHT_RECORD"
MARK = "tilewright_workload"
FORMAT = 1
SAVE_EVERY_S = 2  # a server is ended by a signal, and a worker by os._exit, with no atexit
NOTHING_RECORDED = (
    "nothing was recorded. Check that the program ran on a GPU, and that it called tilewright.ops, "
    'a converted model, torch.compile(backend="tilewright") or an autotuned Triton kernel'
)


@dataclass
class Tally:
    """The calls of one problem, and the layers that made them."""

    calls: int = 0
    layers: dict[str, None] = field(default_factory=dict)
    saved_calls: int = 0


_tallies: dict[tuple[str, str], Tally] = {}  # by file and line
_saving = threading.Lock()


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def line_of(entry: dict[str, Any]) -> str:
    """The settings that the program asked for go in too, as a winner holds only for those."""
    asked = {n: v for n, v in settings.overrides().items() if n in ("backends", "effort")}
    return _dumped({MARK: FORMAT, **entry, **asked})


def note(entry: dict[str, Any]) -> Tally:
    place = path, line = os.environ[VARIABLE], line_of(entry)
    if place not in _tallies:
        if not _tallies:
            _start_saving()
        _tallies[place] = Tally()
        try:
            with open(path, "a") as file:
                lock(file)  # ranks share the file
                file.write(line + "\n")
        except OSError as error:
            logger.warning("cannot record in %s: %s", path, error.strerror)
    return _tallies[place]


def add(path: str | os.PathLike[str], new: Iterable[str]) -> None:
    """This raises ArgumentError unless the file is a workload, or empty, and can be written."""
    with _editing(path) as lines:
        known = {*map(_untallied, lines)}
        lines += [line for line in new if line not in known]


def save_tallies() -> None:
    with _saving:
        due = {place: t for place, t in list(_tallies.items()) if t.calls > t.saved_calls}
        for path in {path for path, _ in due}:
            # `note` has warned of a file that cannot be written.
            with suppress(ArgumentError), _editing(path) as lines:
                for index, line in enumerate(lines):
                    if tally := due.pop((path, _untallied(line)), None):
                        with suppress(TypeError, ValueError):  # someone has edited it
                            lines[index] = _with(tally, json.loads(line))


def _with(tally: Tally, row: dict[str, Any]) -> str:
    calls, layers = tally.calls, [*tally.layers]
    row["calls"] = row.get("calls", 0) + calls - tally.saved_calls
    row["layers"] = [*dict.fromkeys([*row.get("layers", ()), *layers])]
    tally.saved_calls = calls
    return _dumped(row)


def _untallied(line: str) -> str:
    """No JSON string holds a bare quote, and the tally comes last."""
    start, found, _ = line.rpartition(',"calls":')
    return start + "}" if found and line.endswith("]}") else line


def _dumped(row: dict[str, Any]) -> str:
    return json.dumps(row, separators=(",", ":"))


@contextmanager
def _editing(path: str | os.PathLike[str]) -> Iterator[list[str]]:
    """It is edited in place, since other ranks may be waiting for its lock."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            lock(file)
            if (start := file.read(64)) and MARK.encode() not in start:
                raise ArgumentError(f"{path} was not written by --record, so it is not added to")
            before = start + file.read()
            lines = before.decode(errors="surrogateescape").splitlines()
            yield lines
            after = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
            file.seek(kept := len(before) if after.startswith(before) else 0)
            file.write(after[kept:])
            file.truncate()
    except OSError as error:
        raise ArgumentError(f"cannot write to {path}: {error.strerror}") from None


def _start_saving() -> None:
    def save_for_ever() -> None:
        while True:
            time.sleep(SAVE_EVERY_S)
            save_tallies()

    atexit.register(save_tallies)
    threading.Thread(target=save_for_ever, name="tilewright", daemon=True).start()


def _leave_to_parent() -> None:
    global _saving
    _saving = threading.Lock()
    for tally in _tallies.values():
        tally.saved_calls = tally.calls


os.register_at_fork(after_in_child=_leave_to_parent)
