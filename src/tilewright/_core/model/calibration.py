"""`tilewright calibrate` keeps the constants that it fits in the store (see docs/store.md)."""

import json
import logging
import math
import os
import re
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilewright._core import settings
from tilewright._core.device import Device, closest
from tilewright._core.files import read_bytes
from tilewright._core.model.constants import TUNABLE, Constants
from tilewright._core.store.folder import UNREADABLE, write_whole

logger = logging.getLogger("tilewright")

FOLDER = "models"
FORMAT = 1
MAX_BYTES = 2**20
CALIBRATED = "calibrated"
# These constants are factors on a rate of the card, so they hold only with that rate.
SCALED = {"clock_ratio": "clock_mhz", "dram_efficiency": "dram_bytes_per_us"}


def path_for(device: Device) -> Path:
    return _path(settings.current().store, device.name, device.sm_count)


def constants_for(device: Device) -> Constants:
    """Give the card's calibration if the store has one, and otherwise the built-in constants."""
    config = settings.current()
    if not config.calibrated:
        return device.constants
    path = _path(config.store, device.name, device.sm_count)
    try:
        version = os.stat(path)
    except OSError:
        return device.constants
    return _load(path, (version.st_ino, version.st_mtime_ns), device)


def save(device: Device, constants: Constants) -> Path:
    path = path_for(device)
    values = {name: value for name, value in asdict(constants).items() if name in TUNABLE}
    document: dict[str, Any] = {"format": FORMAT, "device": device.name, "constants": values}
    document["rates"] = {rate: getattr(device, rate) for rate in SCALED.values()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, json.dumps(document, indent=2) + "\n")
    return path


@lru_cache(maxsize=16)
def _path(store: Path, card: str, sm_count: int) -> Path:
    name = re.sub(r"\W+", "-", card, flags=re.ASCII).strip("-").lower()
    return store / FOLDER / f"{name}-{sm_count}.json"


@lru_cache(maxsize=16)
def _load(path: Path, version: object, device: Device) -> Constants:
    """A constant that the file lacks keeps its built-in value."""
    try:
        document = json.loads(read_bytes(path, MAX_BYTES))
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {document['format']!r}; this release reads {FORMAT}")
        values = {n: float(v) for n, v in dict(document["constants"]).items() if n in TUNABLE}
        # A file with no rates was fitted against those of the nearest built-in card.
        rates = document.get("rates") or vars(closest(device.name, device.target))
        for name in SCALED.keys() & values:
            values[name] *= float(rates[SCALED[name]]) / getattr(device, SCALED[name])
        if not values or not all(0 < value < math.inf for value in values.values()):
            raise ValueError("its constants are not positive numbers")
    except UNREADABLE as error:
        logger.warning("ignoring the calibration %s: %r", path, error)
        return device.constants
    return replace(device.constants, origin=CALIBRATED, **values)
