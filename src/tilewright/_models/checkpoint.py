"""Finds a checkpoint's files, and reads their headers and tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from tilewright._core.errors import ArgumentError
from tilewright._models.formats import Header

# In transformers' order of preference.
FILES = (("model", "safetensors"), ("pytorch_model", "bin"))
TYPE_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}
TYPE_NAMES |= {torch.float64: "F64", torch.int32: "I32", torch.int64: "I64", torch.bool: "BOOL"}


class Checkpoint:
    def __init__(self, files: Sequence[str], weights_only: bool = True) -> None:
        self.headers: dict[str, Header] = {}
        self._file_of: dict[str, Any] = {}  # each is opened once, as that parses its whole header
        for file in map(str, files):
            if file.endswith(".safetensors"):
                self._add_safetensors(file)
            else:
                self._add_pickle(file, weights_only)

    def tensor(self, key: str) -> Tensor:
        if key not in self._file_of:
            raise ArgumentError("a quantised checkpoint must be saved as safetensors")
        tensor: Tensor = self._file_of[key].get_tensor(key)
        return tensor

    def _add_safetensors(self, file: str) -> None:
        try:
            opened: Any = safe_open(file, "pt")
        except SafetensorError as error:
            raise ArgumentError(f"{file} is damaged or cut short: {error}") from None
        for key in opened.keys():  # noqa: SIM118 (it is no dict)
            part = opened.get_slice(key)
            self.headers[key] = Header(part.get_dtype(), tuple(part.get_shape()))
            self._file_of[key] = opened

    def _add_pickle(self, file: str, weights_only: bool) -> None:
        for key, tensor in torch.load(file, "meta", weights_only=weights_only).items():
            if isinstance(tensor, Tensor):
                dtype = TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
                self.headers[key] = Header(dtype, tuple(tensor.shape))


def optional_file(model: str, name: str, hub_options: Mapping[str, Any]) -> str | None:
    """Find a file in the model's folder, or download it. The result is None if there is none."""
    found: str | None = cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_options,
    )
    return found


def files_of(
    model: str, hub_options: Mapping[str, Any], variant: str | None, use_safetensors: bool | None
) -> list[str]:
    """List the files of weights that transformers is going to load."""
    infix = f".{variant}" if variant else ""
    for stem, suffix in FILES[use_safetensors is False :]:
        if whole := optional_file(model, f"{stem}{infix}.{suffix}", hub_options):
            return [whole]
        if index := optional_file(model, f"{stem}.{suffix}.index{infix}.json", hub_options):
            return list(get_checkpoint_shard_files(model, index, **hub_options)[0])
    return []
