"""A checkpoint's headers say which of a model's layers are quantised, and by which tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tilewright._core.errors import ArgumentError
from tilewright._models.formats import MARKS

EXPERT = re.compile(r"experts\.(\d+)\.")


class Source(NamedTuple):
    """One saved layer is all of a model's parameter, or one part of one expert in it."""

    name: str
    parameter: str
    expert: int | None
    part: int


class Checkpoint:
    def __init__(self, files: Sequence[str]) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ArgumentError("a quantised checkpoint must be saved as safetensors")
        # By layer, and then by tensor. Each file is opened once, as that parses its whole header.
        self._files: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in files:
            opened: Any = safe_open(file, "pt")
            for layer, _, tensor in (key.rpartition(".") for key in opened.keys()):  # noqa: SIM118
                self._files[layer][tensor] = opened

    def has_bias(self, layer: str) -> bool:
        """AutoGPTQ gives every layer one, of zeros where the model has none."""
        return "bias" in self._files[layer] and bool(self._tensor(layer, "bias").any())

    def tensors(self, layer: str, where: torch.device) -> dict[str, Tensor]:
        return {name: self._tensor(layer, name).to(where, copy=True) for name in self._files[layer]}

    def _tensor(self, layer: str, name: str) -> Any:
        return self._files[layer][name].get_tensor(f"{layer}.{name}")

    def sources(self, model: Any) -> Iterator[Source]:
        """transformers' own renaming finds each one's place. One with none is passed over."""
        transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        for name, tensors in self._files.items():
            if not tensors.keys() & set(MARKS):
                continue
            parameter, pattern = rename_source_key(
                f"{name}.weight", renamings, converters, model.base_model_prefix, parameters
            )
            if parameter not in parameters:
                continue
            if pattern is None:
                yield Source(name, parameter, None, 0)
            elif expert := EXPERT.search(name):
                patterns = next(
                    c.source_patterns for c in converters if pattern in c.source_patterns
                )
                yield Source(name, parameter, int(expert[1]), patterns.index(pattern))
            else:
                raise ArgumentError(f"{name} is quantised, and transformers would rearrange it")
