"""Holds every use of transformers' private loader: how it renames, ties and ignores tensors."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright._core.patches import LOADER

STACKING = (("MergeModulelist",), ("MergeModulelist", "Concatenate"))


class Place(NamedTuple):
    """Where transformers puts a saved tensor."""

    parameter: str
    operations: tuple[str, ...] = ()  # that it applies on the way, by name
    part: int = 0  # among the tensors that it concatenates

    @property
    def stacks_experts(self) -> bool:
        return self.operations in STACKING


class Renamer:
    """Translates between the names in a checkpoint and in the model. It needs transformers 5."""

    def __init__(self, model: Any, key_mapping: Mapping[str, str] | None = None) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(model, key_mapping)
        self._rename = loading.rename_source_key
        self._renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        self._prefix, self._parameters = model.base_model_prefix, model.state_dict()

    def place_of(self, key: str) -> Place:
        name, pattern = self._rename(
            key, self._renamings, self._converters, self._prefix, self._parameters
        )
        if name not in self._parameters and key in self._parameters:
            return Place(key)
        if pattern is None:
            return Place(name)
        converter = next(c for c in self._converters if pattern in c.source_patterns)
        operations = tuple(type(operation).__name__ for operation in converter.operations)
        return Place(name, operations, converter.source_patterns.index(pattern))

    def saved_name(self, parameter: str) -> str:
        """The name that `save_pretrained` gives a parameter, or the first expert's part of it."""
        for transform in self._reverses:
            parameter = transform.rename_source_key(parameter)[0]
        return parameter.replace("*", "0")

    @cached_property
    def _reverses(self) -> list[Any]:
        in_order = (*self._renamings, *self._converters)
        return [transform.reverse_transform() for transform in reversed(in_order)]


def renamer_for(model: Any) -> Renamer | None:
    """Make a model's renamer, or return None if its layers go by their own names alone."""
    is_transformers = hasattr(model, "base_model_prefix")
    # transformers 4, as older engines have it, renames nothing.
    if is_transformers and find_spec("transformers.core_model_loading"):
        with LOADER.guard():
            check(model)
            return Renamer(model)
    return None


def check(model: Any) -> None:
    """Raise if transformers lacks anything that the functions here use."""
    renamer, name = Renamer(model), next(iter(model.state_dict()))
    renamer.place_of(renamer.saved_name(name))
    spare_patterns(model), tied_sources(model), stays_in_fp32(model, name, torch.float16)


def spare_patterns(model: Any) -> re.Pattern[str]:
    """Match the tensors that the model's class is known to have no use for."""
    patterns = model._keys_to_ignore_on_load_unexpected or ["(?!)"]
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


def silence_report_of(model: Any, paths: Iterable[str]) -> None:
    """Keep transformers from listing the tensors of these modules, which we read, as unexpected."""
    ours = {re.sub(r"\d+", r"\\d+", re.escape(path)) + r"\." for path in paths}
    model._keys_to_ignore_on_load_unexpected = {
        *(model._keys_to_ignore_on_load_unexpected or ()),
        *ours,
    }


def untie(model: Any, parameter: str) -> None:
    """Give a parameter its own values, as a quantised head has beside its plain embedding."""
    if model.all_tied_weights_keys.pop(parameter, None):
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def tied_sources(model: Any) -> set[str]:
    return set(model.all_tied_weights_keys.values())


def give_placeholder(module: nn.Module, name: str, shape: tuple[int, ...]) -> None:
    """A parent's initialiser may write to this attribute while the model loads."""
    placeholder: Any = torch.empty(shape, device="meta")
    placeholder._is_hf_initialized = True
    setattr(module, name, placeholder)


def stays_in_fp32(model: Any, parameter: str, dtype: torch.dtype) -> bool:
    """Whether transformers keeps the parameter in fp32, in a model of that type."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype is torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    return any(re.search(pattern.replace("*", ".*"), parameter) for pattern in patterns)
