"""Under `tilewright run --record`, each problem that a program meets is added to a workload."""

import json
import logging
import os
from typing import Any

from tilewright._core import settings
from tilewright._core.files import lock

logger = logging.getLogger("tilewright")

VARIABLE = "TILEWRIGHT_RECORD"
MARK = "tilewright_workload"
FORMAT = 1


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def note(entry: dict[str, Any]) -> None:
    """The settings that the program asked for go in too, as a winner holds only for those."""
    asked = {n: v for n, v in settings.overrides().items() if n in ("backends", "effort")}
    line = json.dumps({MARK: FORMAT, **entry, **asked}, separators=(",", ":")) + "\n"
    path = os.environ[VARIABLE]
    if (path, line) in _noted:
        return
    _noted.add((path, line))
    try:
        with open(path, "a") as file:
            lock(file)  # ranks share the file
            file.write(line)
    except OSError as error:
        logger.warning("cannot record in %s: %s", path, error.strerror)


_noted: set[tuple[str, str]] = set()
