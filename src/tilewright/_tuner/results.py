"""Collects a run's results: the tensors that it has returned, and those that it has written."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright._gpu.snapshot import digest, spare_copy
from tilewright._torch.tensors import tree_leaves
from tilewright._tuner.memory import Output

Place = int | Output  # a tensor's position among those returned, or the output that it is
Results = dict[Place, Tensor]


def name_of(place: Place) -> str:
    return place.name if isinstance(place, Output) else f"output {place}"


def copies(results: Mapping[Any, Tensor]) -> Results:
    return {place: spare_copy(tensor) for place, tensor in results.items()}


def digest_of(tensor: Tensor) -> Hashable:
    if not tensor.numel():
        return tensor.shape
    flat = spare_copy(tensor).contiguous().view(-1)
    return tensor.shape, digest(flat.view(torch.uint8))


def tensors_returned(value: Any) -> list[Tensor]:
    """List the tensors, arrays and numbers in what a function has returned, each as a tensor."""
    leaves = _leaves(value, seen=set())
    return [x.detach() if isinstance(x, Tensor) else torch.as_tensor(np.array(x)) for x in leaves]


def has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor | np.ndarray) for leaf in _leaves(value, seen=set()))


def _leaves(value: Any, seen: set[int]) -> Iterator[Any]:
    """Walk containers, dataclasses and the attributes of other objects."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, np.ndarray | np.generic):
            if leaf.dtype.kind in "biufc":
                yield np.asarray(leaf)
        elif isinstance(leaf, Tensor | int | float):
            yield leaf
        elif id(leaf) not in seen and not isinstance(leaf, type | ModuleType):
            seen.add(id(leaf))
            yield from _leaves(_contents(leaf), seen)


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, list | tuple):
        return list(holder)
    if dataclasses.is_dataclass(holder):
        return [getattr(holder, field.name, None) for field in dataclasses.fields(holder)]
    slots = [getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())]
    return [*getattr(holder, "__dict__", {}).values(), *slots]
