"""Records a kernel's call as JSON, without its tensors' contents, and rebuilds it from that."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright._autotune.call import Call
from tilewright._autotune.locations import find, locate
from tilewright._autotune.space import Config
from tilewright._core.errors import ArgumentError
from tilewright._triton.source import describe
from tilewright._tuner import migrate

# Small, so that sums and exponentials of made-up values stay finite.
SCALE = 0.1
PIECE_ELEMENTS = 2**24


def workload_entry(
    call: Call, invented: Sequence[Config] = (), is_bare: bool = False
) -> dict[str, Any]:
    """Describe a call, with the grids of its author's configs and of any `invented` ones."""
    name = call.jit.__name__
    values = ", ".join(f"{n}={describe(value)}" for n, value in call.key_values().items())
    entry: dict[str, Any] = {"op": "kernel", "kernel": name, "subject": f"{name}({values})"}
    try:
        location = locate(call.tuner.fn if is_bare else call.tuner, call.jit.__module__)
        entry |= {"location": location} | _Writer().describe_call(call) | _grids(call, invented)
    except Exception as error:  # recording must not stop the program
        entry["omitted"] = str(error)
    return entry


class _Writer:
    def __init__(self) -> None:
        self._storages: dict[int, tuple[int, int]] = {}  # by address: number and bytes

    def describe_call(self, call: Call) -> dict[str, Any]:
        keywords = {n: value for n, value in call.kwargs.items() if n not in ("grid", "warmup")}
        return {
            "args": [self._value(value) for value in call.args],
            "kwargs": {name: self._value(value) for name, value in keywords.items()},
            "storage_bytes": [size for _, size in self._storages.values()],
        }

    def _value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            found = (len(self._storages), storage.nbytes())
            number, _ = self._storages.setdefault(storage.data_ptr(), found)
            view = [[*value.shape], [*value.stride()], value.storage_offset()]
            return {"tensor": [number, str(value.dtype).removeprefix("torch."), *view]}
        if type(value) in (tuple, list, torch.Size):
            return {"list" if type(value) is list else "tuple": [*map(self._value, value)]}
        if isinstance(value, tl.constexpr):
            return {"constexpr": self._value(value.value)}
        if isinstance(value, tl.dtype):
            return {"dtype": value.name}
        if isinstance(value, TensorDescriptor):
            return {"descriptor": {name: self._value(part) for name, part in vars(value).items()}}
        if hasattr(value, "arg_names"):
            return {"function": locate(value, value.__module__)}
        if getattr(value, "shape", None) == ():  # a NumPy scalar
            return value.item()
        raise TypeError(f"an argument of type {type(value).__name__} cannot be recorded")


def _grids(call: Call, invented: Sequence[Config]) -> dict[str, Any]:
    """Record the grid. A function of the config becomes a table."""
    configs = call.pruned()
    if not callable(call.kwargs["grid"]):
        return {"knobs": [], "grids": {_cell({}, []): [*map(int, call.kwargs["grid"])]}}
    knobs = sorted(
        {name for config in configs for name in config.kwargs if name in call.tuner.arg_names}
    )
    grids = {_cell(call.jit_values(c), knobs): [*map(int, call.grid(c))] for c in configs}
    for config in (*call.tuner.configs, *invented):  # another card's pruner may leave others
        with suppress(Exception):
            grids[_cell(call.jit_values(config), knobs)] = [*map(int, call.grid(config))]
    return {"knobs": knobs, "grids": grids}


def _cell(values: dict[str, Any], knobs: list[str]) -> str:
    return json.dumps([describe(values.get(name)) for name in knobs])


class Reader:
    """Rebuilds a call. Floats and bytes are random. Wider integers may index, so they are zero."""

    def __init__(self, entry: dict[str, Any], where: torch.device) -> None:
        self._entry, self._where = entry, where
        self._generator = torch.Generator(where).manual_seed(0)
        self._storages: dict[int, Tensor] = {}
        self.has_zeroed_integers = False

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: self._value(value) for name, value in self._entry["kwargs"].items()}
        return [*map(self._value, self._entry["args"])], keywords

    def grid(self, tuner: Any) -> Callable[[dict[str, Any]], tuple[int, ...]]:
        grids = migrate.recorded_grids(self._entry["grids"], tuner)

        def look_up(values: dict[str, Any]) -> tuple[int, ...]:
            cell = _cell(values, self._entry["knobs"])
            if cell not in grids:
                raise ArgumentError("its configs have changed since it was recorded")
            return tuple(grids[cell])

        return look_up

    def _value(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        ((kind, content),) = data.items()
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(self._value, content))
        if kind == "descriptor":
            return TensorDescriptor(**{name: self._value(part) for name, part in content.items()})
        if kind == "constexpr":
            return tl.constexpr(self._value(content))
        if kind == "tensor":
            return self._tensor(*content)
        return tl.dtype(content) if kind == "dtype" else find(content)

    def _tensor(self, number: int, name: str, shape: Any, strides: Any, offset: int) -> Tensor:
        dtype = getattr(torch, name)
        if number not in self._storages:
            size = self._entry["storage_bytes"][number]
            memory = torch.zeros(size + -size % 16, dtype=torch.uint8, device=self._where)
            self._storages[number] = memory
            self._fill(memory.view(dtype))
        return self._storages[number].view(dtype).as_strided(shape, strides, offset)

    def _fill(self, memory: Tensor) -> None:
        if memory.is_floating_point():
            for piece in memory.split(PIECE_ELEMENTS):
                wide = torch.empty_like(piece, dtype=torch.float32)
                piece.copy_(wide.normal_(0, SCALE, generator=self._generator))
        elif memory.element_size() == 1:
            memory.random_(generator=self._generator)
        else:
            self.has_zeroed_integers = True
