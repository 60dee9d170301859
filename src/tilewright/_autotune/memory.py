"""The caller's memory during a search: saved before a config may write it, and put back after."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.call import Call, Config, is_descriptor, tensors_in
from tilewright._core.launch import leaves
from tilewright._gpu.pointer_tables import pointed_at
from tilewright._gpu.snapshot import Region, Snapshot, digest, synchronize
from tilewright._triton.effects import Access, Effects, effects
from tilewright._triton.jit import pointer_arguments

logger = logging.getLogger("tilewright")

POISON = 0x7B  # large but finite in every float type


@dataclass(frozen=True)
class Output:
    name: str
    tensor: Tensor
    region: Region


class Memory:
    def __init__(self, call: Call, hooked: bool) -> None:
        """A hook may write to any argument, so `hooked` has them all saved."""
        self._call, self._hooked = call, hooked
        self._snapshot = Snapshot(call.where)
        self._declared: list[Region] = []
        self._poisoned: list[Region] = []
        self._seen: set[Effects | None] = set()
        self._block_shapes = [
            (leaf, list(leaf.block_shape))
            for _, leaf in leaves(tuple(call.named.values()))
            if is_descriptor(leaf)
        ]
        self.outputs: list[Output] = []
        self.has_atomics = False

    @contextmanager
    def protected(self) -> Iterator[None]:
        call, hooked = self._call, self._hooked
        versioned = tuple(t for t in call.tensors if hooked and not t.is_inference())
        versions = tuple(tensor._version for tensor in versioned)
        synchronize(call.where)  # other streams may be writing beside the arguments
        for tensor in call.tensors * hooked:
            self._snapshot.watch(tensor, reread=False)
        for tensor in tensors_in(tuple(map(call.named.get, call.tuner.restore_value))):
            self._declared.append(self._snapshot.watch(tensor, reread=True))
        for tensor in tensors_in(tuple(map(call.named.get, call.tuner.reset_to_zero))):
            self._snapshot.watch(tensor, reread=False)
        try:
            yield
        finally:
            self._poisoned = []
            if is_alive(call.where):
                self.reset()
            torch._C._autograd._unsafe_set_version_counter(versioned, versions)

    def reset(self) -> None:
        """To the state that every config starts from."""
        self._snapshot.restore()
        self.reset_descriptors()
        for region in self._poisoned:
            region.live.fill_(POISON)

    def reset_descriptors(self) -> None:
        for descriptor, block_shape in self._block_shapes:
            descriptor.block_shape = list(block_shape)

    def reset_for_timing(self) -> None:
        self._snapshot.restore_reread()

    def restore_declared(self) -> None:
        self._snapshot.restore(self._declared)

    def start_of(self, output: Output) -> Tensor:
        if any(output.region is region for region in self._poisoned):
            byte = torch.full((16,), POISON, dtype=torch.uint8).view(output.tensor.dtype)[0]
            return byte.to(output.tensor.device).expand(output.tensor.shape)
        return output.region.view(output.tensor, output.region.saved)

    def guard(self, kernel: Any, config: Config) -> None:
        """Saves all that this compiled kernel may write. With no kernel, that is everything."""
        found = effects(kernel) if kernel is not None else None
        if found in self._seen:
            return
        self._seen.add(found)
        self._snapshot.restore()
        accesses = self._accesses(kernel, found, config)
        read = {tensor.untyped_storage().data_ptr() for _, tensor, a in accesses if a.reads}
        for name, tensor, access in accesses:
            if access.writes:
                region = self._snapshot.watch(tensor, tensor.untyped_storage().data_ptr() in read)
                if not any(output.tensor is tensor for output in self.outputs):
                    self.outputs.append(Output(name, tensor, region))
        self.has_atomics |= found.has_atomics if found else False
        if found and found.indirect.writes:
            self._guard_tables(found.indirect)

    def result_digest(self, scratch: Any) -> Hashable:
        regions = {id(o.region): o.region for o in self.outputs if o.name not in scratch}
        return tuple((number, digest(region.live)) for number, region in regions.items())

    def poison_if_unchanged(self, run: Callable[[], Any]) -> None:
        """A recycled buffer may hold the right answer already, and hide what a config skips."""
        for output in self.outputs:
            region = output.region
            same_device = region.saved.device == region.live.device
            if not region.reread and same_device and torch.equal(region.live, region.saved):
                self._poisoned.append(region)
        if self._poisoned:
            self.reset()
            run()

    def _accesses(
        self, kernel: Any, found: Effects | None, config: Config
    ) -> list[tuple[str, Tensor, Access]]:
        values = self._call.jit_values(config)
        if found:
            pointers = pointer_arguments(kernel, values)
            if len(pointers) == len(found.arguments):
                pairs = zip(pointers, found.arguments, strict=True)
                return [(n, t, access) for (n, value), access in pairs for t in tensors_in(value)]
        return [(name, t, Access()) for name, value in values.items() for t in tensors_in(value)]

    def _guard_tables(self, access: Access) -> None:
        values = [leaf for _, leaf in leaves(tuple(self._call.named.values()))]
        blocks = list(pointed_at(values, self._call.where))
        for block in blocks:
            self._snapshot.watch(block, access.reads)
        if not blocks:
            logger.warning(
                "%s writes through addresses that lead to no PyTorch tensor; "
                "what its trials write there cannot be undone",
                self._call.jit.__name__,
            )


def is_alive(where: torch.device) -> bool:
    """After an illegal access, CUDA refuses everything until the process ends."""
    try:
        synchronize(where)
    except RuntimeError:
        return False
    return True
