"""Describes one launch of a `@triton.jit` function, and finds what it may read and write."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._core.launch import leaves, map_leaves
from tilewright._gpu.pointer_tables import CannotRestoreError, pointed_at
from tilewright._triton.effects import Access, Effects, effects
from tilewright._triton.flops import dot_flops
from tilewright._triton.jit import grid_of, pointer_arguments
from tilewright._triton.launches import Arguments


class TensorArgument(NamedTuple):
    name: str
    tensor: Tensor
    access: Access


@dataclass(frozen=True)
class KernelLaunch:
    """A launch that is about to be made."""

    name: str
    compiled: Any  # Triton's CompiledKernel; None in the interpreter, or if it cannot be found
    values: dict[str, Any]  # of the kernel's parameters, by name
    arguments: Arguments  # as `send` takes them, with the grid among the keywords
    send: Callable[[Arguments], Any]

    def run(self) -> Any:
        return self.send(self.arguments)

    def run_on(self, convert: Callable[[Tensor], Tensor]) -> Any:
        """Launch with other tensors in place of the arguments', inside descriptors too."""

        def converted(leaf: Any) -> Any:
            tensor = tensor_of(leaf)
            if tensor is None or not tensor.numel():
                return leaf
            if tensor is leaf:
                return convert(tensor)
            wrapper = copy.copy(leaf)
            wrapper.base = convert(tensor)
            return wrapper

        return self.send(map_arguments(converted, self.arguments))

    @property
    def grid(self) -> tuple[int, ...]:
        return grid_of(self.arguments[1]["grid"], self.values)

    @cached_property
    def effects(self) -> Effects | None:
        """What the kernel's IR shows, or None if there is none to read."""
        return None if self.compiled is None else effects(self.compiled)

    @cached_property
    def tensors(self) -> list[TensorArgument]:
        """The tensors among the arguments. Without the IR, each counts as read and written."""
        accesses = [(name, value, Access()) for name, value in self.values.items()]
        if self.effects:
            pointers = pointer_arguments(self.compiled, self.values)
            if len(pointers) == len(self.effects.arguments):
                pairs = zip(pointers, self.effects.arguments, strict=True)
                accesses = [(name, value, access) for (name, value), access in pairs]
        return [
            TensorArgument(name, tensor, access)
            for name, value, access in accesses
            for tensor in tensors_in(value)
        ]

    @property
    def follows_addresses(self) -> bool:
        """Whether it is known to reach memory through addresses that it gets as integers."""
        return bool(self.effects and (self.effects.indirect.reads or self.effects.indirect.writes))

    def moved_bytes(self) -> int:
        """Count one pass over each tensor for a read, and one for a write. Without IR, it is 0."""
        if not self.effects or self.follows_addresses:
            return 0
        read = {_span(tensor) for _, tensor, access in self.tensors if access.reads}
        written = {_span(tensor) for _, tensor, access in self.tensors if access.writes}
        return sum(size for _, size in [*read, *written])

    def flops(self) -> dict[str, float]:
        ir = self.compiled.asm.get("ttir", "") if self.compiled else ""
        return dot_flops(ir, self.values, self.grid)

    def behind_addresses(self, where: torch.device) -> list[Tensor]:
        """Find the allocations that it may write through such addresses."""
        found = self.effects
        if found and not found.indirect.writes:
            return []
        blocks = pointed_at(leaves(tuple(self.values.values())), where)
        if found and not blocks and not found.casts_pointers:
            raise CannotRestoreError("it writes through addresses that lead to no PyTorch tensor")
        return blocks


def _span(tensor: Tensor) -> tuple[int, int]:
    """Give a tensor's address, and its bytes without those that a broadcast repeats."""
    extents = (n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.data_ptr(), prod(extents) * tensor.element_size()


def tensor_of(value: Any) -> Tensor | None:
    """Return the value if it is a tensor, or the one that a descriptor or `reinterpret` wraps."""
    tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, Tensor) else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in an argument, which may be a tuple. Empty ones are left out."""
    for leaf in leaves(value):
        tensor = tensor_of(leaf)
        if tensor is not None and tensor.numel():
            yield tensor


def map_arguments(convert: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    args, kwargs = arguments
    return map_leaves(convert, args), {name: map_leaves(convert, v) for name, v in kwargs.items()}
