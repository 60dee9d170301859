"""What a function writes is saved as it is about to, and put back before the next call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.memory import POISON, accesses_of, behind_addresses, poison_like
from tilewright._core.errors import ArgumentError
from tilewright._gpu.snapshot import Region, Snapshot, is_alive, memory_of, spare_copy, synchronize
from tilewright._gpu.timer import Run
from tilewright._torch.machinery import without_modes
from tilewright._torch.operations import Operation, plain_tensors
from tilewright._torch.tensors import tree_leaves
from tilewright._triton.effects import effects


@dataclass(frozen=True)
class Output:
    value: Tensor  # a contiguous copy
    start: Tensor  # what its place held before the call


class FunctionMemory:
    """Only what outlives a call is saved. What a call allocates is its own, even if it keeps it."""

    def __init__(self, where: torch.device, mutates: list[Tensor]) -> None:
        self._where, self._mutates = where, mutates
        self._snapshot = Snapshot(where)
        self._regions: dict[Region, None] = {}
        self._poisoned: list[Region] = []
        self._compared: list[Tensor] | None = None  # for a function that returns nothing
        # Of the current call, with storages by their addresses.
        self._allocated: set[int] = set()
        self._read: set[int] = set()
        self._written: dict[Any, Tensor] = {}
        self._returned: list[Tensor] = []
        self.dtypes: set[torch.dtype] = set()  # that its kernels have been given
        self.has_atomics = False

    @contextmanager
    def protected(self) -> Iterator[None]:
        synchronize(self._where)  # so that no config is blamed for the caller's own fault
        generators = [torch.default_generator]
        if self._where.type == "cuda":
            generators.append(torch.cuda.default_generators[self._where.index])
        self._random_states = [(generator, generator.get_state()) for generator in generators]
        try:
            yield
        finally:
            self._poisoned = []
            if is_alive(self._where):
                self.restore()
            vars(self).clear()  # the copies go now, not when the garbage collector next runs

    def restore(self) -> None:
        # A later stretch of a large storage may have saved what was written to an earlier one.
        self._snapshot.restore(reversed(self._regions))
        for generator, state in self._random_states:
            generator.set_state(state)

    def reset(self) -> None:
        """Memory returns to the state that every watched call starts from."""
        self.restore()
        for region in self._poisoned:
            region.fill(POISON)
        self._allocated, self._read, self._written, self._returned = set(), set(), {}, []
        for tensor in plain_tensors(self._mutates):
            self._read.add(_address(tensor))
            self._save(tensor)

    def around_operation(self, operation: Operation, run: Run) -> Any:
        for tensor in operation.written:
            self._save(tensor)
        given = set(map(_address, operation.tensors))
        self._read |= given if operation.computes else set()
        result = run()
        for tensor in plain_tensors(result):
            if _address(tensor) not in given or operation.adopts:
                self._allocated.add(_address(tensor))
                if operation.leaves_blank:
                    # A recycled buffer may hold the right answer, and hide what a config skips.
                    # Integers may be indices, for which zero is the safest.
                    memory_of(tensor).fill_(POISON if tensor.is_floating_point() else 0)
        return result

    def before_launch(self, name: str, kernel: Any, values: dict[str, Any]) -> None:
        """With no compiled `kernel` to read, every argument counts as written."""
        found = None if kernel is None else effects(kernel)
        for _, tensor, access in accesses_of(kernel, found, values):
            if tensor.is_cuda and self._where.type == "cuda" and tensor.device != self._where:
                raise ArgumentError(
                    f"{name} runs on {tensor.device}, but tune times {self._where}: "
                    f"call it under torch.cuda.device({tensor.device.index})"
                )
            self.dtypes.add(tensor.dtype)
            if access.reads:
                self._read.add(_address(tensor))
            if access.writes:
                self._save(tensor)
        self.has_atomics |= bool(found and found.has_atomics)
        for block in behind_addresses(found, values, self._where):
            self._save(block)

    def outputs(self, returned: Any) -> list[Output]:
        """If nothing is returned, they are the lasting tensors that the first call wrote."""
        leaves = (x for x in tree_leaves(returned) if isinstance(x, Tensor | int | float))
        self._returned = [torch.as_tensor(leaf).detach() for leaf in leaves]
        if not self._returned:
            self._compared = self._compared or list(self._written.values())
            self._returned = self._compared
        return [Output(_copy(tensor), self._start_of(tensor)) for tensor in self._returned]

    def poison_unchanged(self) -> bool:
        """The caller's buffers may hold the right answer too. This says if any are now poisoned."""
        for tensor in self._returned:
            region = self._region_of(tensor)
            if region and _address(tensor) not in self._read and region.is_unchanged():
                self._poisoned.append(region)
        return bool(self._poisoned)

    def _save(self, tensor: Tensor) -> None:
        if _address(tensor) not in self._allocated:
            with without_modes():
                self._regions[self._snapshot.watch(memory_of(tensor), reread=True)] = None
                self._written[tensor.data_ptr(), tensor.shape, tensor.dtype] = tensor.detach()

    def _region_of(self, tensor: Tensor) -> Region | None:
        for plain in plain_tensors(tensor):
            first, size = (memory := memory_of(plain)).data_ptr(), len(memory)
            for region in self._regions:
                if 0 <= first - region.live.data_ptr() <= len(region.live) - size:
                    return region
        return None

    def _start_of(self, tensor: Tensor) -> Tensor:
        region = self._region_of(tensor)
        if region is None or region in self._poisoned:
            return poison_like(tensor)
        return region.view(tensor, region.saved)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy(tensor: Tensor) -> Tensor:
    return spare_copy(tensor).contiguous()
