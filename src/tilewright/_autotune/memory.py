"""A search saves the caller's memory before a config may write it, and puts it back after."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.call import Call, is_descriptor, tensors_in
from tilewright._autotune.configs import Config
from tilewright._core.launch import leaves
from tilewright._gpu.pointer_tables import CannotRestoreError, pointed_at
from tilewright._gpu.snapshot import Region, Snapshot, digest, is_alive, synchronize
from tilewright._torch.tensors import keeping_versions
from tilewright._triton.effects import Access, Effects, effects
from tilewright._triton.jit import pointer_arguments

logger = logging.getLogger("tilewright")

POISON = 0x7B  # large but finite in every float type
LARGE_BYTES = 8 * 2**30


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
        given = (leaf for _, leaf in leaves(tuple(call.named.values())))
        self._block_shapes = [(x, list(x.block_shape)) for x in given if is_descriptor(x)]
        self.outputs: list[Output] = []
        self.has_atomics = False
        self.follows_addresses = False

    @contextmanager
    def protected(self) -> Iterator[None]:
        call, hooked = self._call, self._hooked
        synchronize(call.where)  # so that no config is blamed for the caller's own fault
        for tensor in call.tensors * hooked:
            self._watch(tensor, reread=False)
        for tensor in tensors_in(tuple(map(call.named.get, call.tuner.restore_value))):
            self._declared.append(self._snapshot.watch(tensor, reread=True))
        for tensor in tensors_in(tuple(map(call.named.get, call.tuner.reset_to_zero))):
            self._snapshot.watch(tensor, reread=False)
        with keeping_versions(call.tensors * hooked):
            try:
                yield
            finally:
                self._poisoned = []
                if is_alive(call.where):
                    self.reset()

    def reset(self) -> None:
        """Memory returns to the state that every config starts from."""
        self._snapshot.restore()
        self.reset_descriptors()
        for region in self._poisoned:
            region.fill(POISON)

    def reset_descriptors(self) -> None:
        for descriptor, block_shape in self._block_shapes:
            descriptor.block_shape = list(block_shape)

    def reset_for_timing(self) -> None:
        self._snapshot.restore_reread()

    def restore_declared(self) -> None:
        self._snapshot.restore(self._declared)

    def start_of(self, output: Output) -> Tensor:
        if output.region in self._poisoned:
            return poison_like(output.tensor)
        return output.region.view(output.tensor, output.region.saved)

    def guard(self, kernel: Any, config: Config) -> None:
        """This saves all that the compiled kernel may write. With no kernel, that is everything."""
        found = effects(kernel) if kernel is not None else None
        if found in self._seen:
            return
        self._seen.add(found)
        self._snapshot.restore()
        accesses = accesses_of(kernel, found, self._call.jit_values(config))
        read = {tensor.untyped_storage().data_ptr() for _, tensor, a in accesses if a.reads}
        for name, tensor, access in accesses:
            if access.writes:
                region = self._watch(tensor, tensor.untyped_storage().data_ptr() in read)
                if not any(output.tensor is tensor for output in self.outputs):
                    self.outputs.append(Output(name, tensor, region))
        self.has_atomics |= found.has_atomics if found else False
        self.follows_addresses |= bool(found and (found.indirect.reads or found.indirect.writes))
        for block in behind_addresses(found, self._call.named, self._call.where):
            self._snapshot.watch(block, found is None or found.indirect.reads)

    @property
    def may_stray(self) -> bool:
        """A kernel gets an address, not a view, so it may write beside a slice."""
        return any(output.region.has_surroundings for output in self.outputs)

    def find_strays(self, config: Config) -> None:
        """The kernel runs on private copies, where no write can be another thread's."""
        regions = {o.region.live.data_ptr(): o.region for o in self.outputs}
        copies = {r: r.private_copy() for r in regions.values() if r.has_surroundings}

        def moved(tensor: Tensor) -> Tensor:
            region = regions.get(tensor.untyped_storage().data_ptr())
            return region.view(tensor, copies[region]) if region in copies else tensor

        self._call.with_tensors(moved).run(config)
        synchronize(self._call.where)
        for region, copy in copies.items():
            region.note_strays(copy)

    def result_digest(self, scratch: Any) -> Hashable:
        regions = {id(o.region): o.region for o in self.outputs if o.name not in scratch}
        return tuple((number, digest(region.live)) for number, region in regions.items())

    def poison_if_unchanged(self, run: Callable[[], Any]) -> None:
        """A recycled buffer may hold the right answer already, and hide what a config skips."""
        for output in self.outputs:
            region = output.region
            if not region.reread and region.is_unchanged():
                self._poisoned.append(region)
        if self._poisoned:
            self.reset()
            run()

    def _watch(self, tensor: Tensor, reread: bool) -> Region:
        if tensor.nbytes > LARGE_BYTES:
            _warn_of_copy(self._call.jit.__name__)
        return self._snapshot.watch(tensor, reread)


def poison_like(tensor: Tensor) -> Tensor:
    element = torch.full((16,), POISON, dtype=torch.uint8, device="cpu").view(tensor.dtype)[0]
    return element.to(tensor.device).expand(tensor.shape)


def accesses_of(
    kernel: Any, found: Effects | None, values: dict[str, Any]
) -> list[tuple[str, Tensor, Access]]:
    """Each tensor comes with its argument's name. Where nothing was `found`, all are written."""
    if found:
        pointers = pointer_arguments(kernel, values)
        if len(pointers) == len(found.arguments):
            pairs = zip(pointers, found.arguments, strict=True)
            return [(n, t, access) for (n, value), access in pairs for t in tensors_in(value)]
    return [(name, t, Access()) for name, value in values.items() for t in tensors_in(value)]


def behind_addresses(
    found: Effects | None, values: dict[str, Any], where: torch.device
) -> list[Tensor]:
    """Find what a kernel may write through addresses. If nothing was `found`, any may."""
    if found and not found.indirect.writes:
        return []
    blocks = pointed_at([leaf for _, leaf in leaves(tuple(values.values()))], where)
    if found and not blocks and not found.casts_pointers:
        raise CannotRestoreError("it writes through addresses that lead to no PyTorch tensor")
    return blocks


@cache
def _warn_of_copy(kernel: str) -> None:
    logger.warning(
        "tuning %s saves a copy of a tensor of over %d GiB that it writes to. To avoid that, call "
        "it first on a small tensor with the same key, or set the mode to predict",
        kernel,
        LARGE_BYTES >> 30,
    )
