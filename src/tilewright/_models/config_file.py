"""Finds and reads a model's config.json, on the disk or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tilewright._core import sheets
from tilewright._core.errors import ArgumentError, naming
from tilewright._models.guessed import HIDDEN
from tilewright._models.methods import MODELOPT_FILE, from_modelopt_file, stated_quantisation

MAX_BYTES = 32 * 2**20
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_config(document: Any) -> bool:
    names = (*HIDDEN, "text_config", "model_type", "architectures")
    return isinstance(document, dict) and any(name in document for name in names)


def is_of_diffusers(document: Any) -> bool:
    return isinstance(document, dict) and "_diffusers_version" in document


def is_hub_name(model: str) -> bool:
    return not os.path.exists(model) and bool(HUB_NAME.fullmatch(model)) and model[-5:] != ".json"


def path_of(model: str) -> Path:
    """Find the config, given a config.json, its folder, or a name on the Hub."""
    path = _downloaded(model) if is_hub_name(model) else Path(model)
    return path / "config.json" if os.path.isdir(path) else path


def config_of(model: str) -> dict[str, Any]:
    path = path_of(model)
    document = _json(path)
    if not is_config(document):
        raise ArgumentError(f"{path} is not a model's config.json")
    return completed(document, path)


def completed(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Complete a config.json with the files that lie beside it."""
    beside = path.with_name(MODELOPT_FILE)
    return with_modelopt_file(document, lambda: beside if beside.is_file() else None)


def with_modelopt_file(
    document: dict[str, Any], find_file: Callable[[], str | Path | None]
) -> dict[str, Any]:
    """Add the quantisation that NVIDIA's releases keep in a file of its own."""
    file = None if stated_quantisation(document) else find_file()
    if file is None:
        return document
    return document | {"quantization_config": from_modelopt_file(_json(Path(file)))}


def fields_of(document: dict[str, Any]) -> dict[str, Any]:
    """Give the language model's fields, which a model of several kinds of input keeps apart."""
    inner = document.get("text_config")
    stated = {k: v for k, v in inner.items() if v is not None} if isinstance(inner, dict) else {}
    return document | stated


def _json(path: Path) -> Any:
    with naming(path):
        text = sheets.read_text(path, MAX_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from None


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download

        path = Path(hf_hub_download(name, "config.json"))
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, MODELOPT_FILE)  # which lands beside it
        return path
    except Exception as error:  # the library may be missing too
        cause = " ".join(str(error).split())[:200]
        raise ArgumentError(
            f"{name} is no file or folder, and the Hub did not give its config.json: {cause}"
        ) from None
