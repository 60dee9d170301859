"""Loads a folder that PEFT has saved: the model that it names, and then the adapter onto that."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tilewright._core import sheets
from tilewright._core.errors import ArgumentError, naming
from tilewright._models import checkpoint
from tilewright._models.config_file import MAX_BYTES

ADAPTER_FILE = "adapter_config.json"


class Base(NamedTuple):
    name: str
    revision: str | None


def base_of(name: str, hub_options: Mapping[str, Any]) -> Base | None:
    """Name the model that a folder holds an adapter for. None means that it is a model itself."""
    file = checkpoint.optional_file(name, ADAPTER_FILE, hub_options)
    if file is None or checkpoint.optional_file(name, "config.json", hub_options):
        return None
    with naming(Path(file)):
        try:
            fields = json.loads(sheets.read_text(Path(file), MAX_BYTES))
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"it is not JSON: {error}") from None
        base = fields.get("base_model_name_or_path") if isinstance(fields, dict) else None
        if not base or not isinstance(base, str):
            raise ArgumentError("it names no model in base_model_name_or_path")
    if find_spec("peft") is None:
        raise ArgumentError(f"{name} holds an adapter, which needs `pip install peft`")
    return Base(base, fields.get("revision"))


def load_onto(model: Any, name: str, hub_options: Mapping[str, Any]) -> None:
    report = model.load_adapter(name, adapter_kwargs=dict(hub_options))
    unplaced = getattr(report, "unexpected_keys", ())
    if unplaced:
        raise ArgumentError(f"the adapter's {min(unplaced)} is no tensor of {type(model).__name__}")
