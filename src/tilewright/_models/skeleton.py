"""Builds a model with no weights from its config.json, by transformers, on the meta device."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tilewright._core.errors import ArgumentError
from tilewright._models.classes import named_class
from tilewright._models.internals import stays_in_fp32

# Each of these becomes a Python object when the model is built.
COUNTED = re.compile(r"(num|n)_\w*(layers?|blocks|experts|labels)|\w+_layers|depth")
MAX_COUNT = 4096


class NotBuiltError(Exception):
    """transformers cannot build the model. The message completes "as ..."."""


def build(document: dict[str, Any], attention: str | None = "eager") -> tuple[Any, list[str]]:
    """Build the model, and return it with remarks. With no `attention` it has transformers' own."""
    _check_counts(document)
    try:
        import transformers
    except ImportError:
        raise NotBuiltError("transformers is not installed") from None
    library = f"transformers {transformers.__version__}"
    kind = _model_type(transformers, document)
    if kind is None:
        stated = str(document.get("model_type"))[:40]
        raise NotBuiltError(f"{library} knows no model_type {stated!r}")
    document = document | {"model_type": kind}
    try:
        with TemporaryDirectory() as folder:  # its own reader also upgrades older configs
            Path(folder, "config.json").write_text(json.dumps(_without_kernels(document)))
            config = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, attn_implementation=attention
            )
        text = config if config.is_encoder_decoder else config.get_text_config()
        config = text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else config
        with torch.device("meta"):
            model = _class_for(transformers, config)(config)
    except Exception as error:  # it checks a config's values by using them
        cause = " ".join(str(error).split())[:200]
        raise NotBuiltError(f"{library} cannot build it ({cause})") from None
    has_others = any(document.get(name) for name in ("vision_config", "audio_config"))
    return model, ["only the language model is tuned, not its other encoders"] if has_others else []


def cast_as_loaded(model: Any, dtype: torch.dtype) -> None:
    """Give each parameter the type that `from_pretrained` would."""
    model.to(dtype)
    for name, parameter in model.named_parameters():
        if stays_in_fp32(model, name, dtype):
            parameter.data = parameter.data.float()


def _model_type(transformers: Any, document: dict[str, Any]) -> str | None:
    """Find the model's type. One that transformers lacks may have an architecture that it knows."""
    kind, architectures = document.get("model_type"), document.get("architectures")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return kind
    for name in architectures if isinstance(architectures, list) else ():
        config_class = getattr(getattr(transformers, str(name), None), "config_class", None)
        if config_class is not None:
            return str(config_class.model_type)
    return None


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the fields that name an implementation of a layer, which might be downloaded."""
    return {
        name: _without_kernels(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if "_implementation" not in name
    }


def _class_for(transformers: Any, config: Any) -> Any:
    named = named_class(transformers, config)
    if named:
        return named
    tasks = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
    if config.is_encoder_decoder:
        tasks.insert(0, "SEQ_TO_SEQ_CAUSAL_LM")
    for task in tasks:
        mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
        if type(config) in mapping:
            return mapping[type(config)]
    return transformers.MODEL_MAPPING[type(config)]


def _check_counts(config: dict[str, Any]) -> None:
    parts = [config]
    for part in parts:
        for name, value in part.items():
            if isinstance(value, dict):
                parts.append(value)
            elif type(value) is int and value > MAX_COUNT and COUNTED.fullmatch(name):
                raise ArgumentError(f"{name[:40]} is over the limit of {MAX_COUNT:,}")
