"""Keeps a copy of the memory that trials write, and puts it back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._core.device import MIB
from tilewright._gpu.capacity import free_bytes

# A kernel gets an address, not a view, so it may write anywhere in the storage. Only a view of
# something far larger, such as one layer of a KV cache, is saved without its surroundings.
MAX_SURROUNDINGS_BYTES = 256 * MIB
RESERVE_BYTES = 32 * MIB
DIGEST_COLUMNS = 1021  # a prime, so that no tile lines up with it


def spare_copy(memory: Tensor) -> Tensor:
    """Copy a tensor: to the host, if the GPU is short of room."""
    wanted_bytes = 2 * memory.nbytes + RESERVE_BYTES
    if free_bytes(memory.device, wanted_bytes) >= wanted_bytes:
        try:
            return memory.clone()
        except torch.OutOfMemoryError:
            pass
    return memory.to("cpu", copy=True)


class Layout(NamedTuple):
    """A tensor's bytes in a region, in the order of their addresses."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first: int
    item_bytes: int


@dataclass(eq=False)
class Region:
    """A storage, or a stretch of a large one, with a copy of it.

    Other threads may be using it, so only the watched tensors, and what a kernel writes beside
    them, are ever put back.
    """

    live: Tensor  # bytes; writing to it leaves the caller's version counters alone
    saved: Tensor
    is_read: bool = False  # so what one run leaves here may change what the next does
    layouts: set[Layout] = field(default_factory=set)  # of the watched tensors
    beside: Tensor | None = None  # indices of the bytes that a kernel writes beside them

    @property
    def has_surroundings(self) -> bool:
        """Whether it is a whole storage, and no one tensor covers it."""
        is_covered = any(p.is_contiguous() and p.nbytes == len(self.live) for p in self._parts())
        return not is_covered and len(self.live) == self.live.untyped_storage().nbytes()

    def view(self, tensor: Tensor, contents: Tensor) -> Tensor:
        """Give `tensor` as it lies in a copy of this region."""
        offset_bytes = tensor.data_ptr() - self.live.data_ptr() + contents.storage_offset()
        blank = torch.empty(0, dtype=tensor.dtype, device=contents.device)
        offset = int(offset_bytes) // tensor.element_size()
        return blank.set_(contents.untyped_storage(), offset, tensor.shape, tensor.stride())

    def restore(self) -> None:
        self._copy_watched(self.saved, self.live)

    def fill(self, byte: int) -> None:
        for part in self._parts():
            part.fill_(byte)

    def is_unchanged(self) -> bool:
        pairs = zip(self._pieces(self.live), self._pieces(self.saved), strict=True)
        return all(torch.equal(live, saved.to(live.device)) for live, saved in pairs)

    def has_saved(self, tensor: Tensor, value: Tensor) -> bool:
        """Whether a tensor's place held just these bits when it was saved."""
        saved, given = (t.contiguous().view(-1) for t in (self.view(tensor, self.saved), value))
        return torch.equal(saved.view(torch.uint8), given.to(saved.device).view(torch.uint8))

    def private_copy(self) -> Tensor:
        """Copy what is watched as it is now, amid its surroundings as they were saved."""
        live, lead = self.live, self.live.data_ptr() % 16
        memory = live.new_empty(lead + len(live), pin_memory=live.is_pinned())
        copy = memory[lead:].copy_(self.saved)
        self._copy_watched(live, copy)
        return copy

    def take_writes_from(self, copy: Tensor) -> None:
        """Take over what a kernel has written to a private copy, and watch those bytes too."""
        changed = copy != self.saved.to(copy.device)
        for part in self._parts(changed):
            part.fill_(False)
        # An element's other bytes may change in another launch, whose atomics round differently.
        item_bytes = gcd(len(copy), *(layout.item_bytes for layout in self.layouts))
        elements = changed.view(-1, item_bytes)
        elements |= elements.any(dim=1, keepdim=True)
        if self.beside is not None:
            changed[self.beside] = True
        if changed.any():
            self.beside = changed.nonzero().flatten()
        self._copy_watched(copy, self.live)

    def _parts(self, contents: Tensor | None = None) -> Iterator[Tensor]:
        contents = self.live if contents is None else contents
        for shape, strides, first, _ in self.layouts:
            yield contents.as_strided(shape, strides, contents.storage_offset() + first)

    def _pieces(self, contents: Tensor) -> Iterator[Tensor]:
        """Cut the watched tensors up, as a copy from the host takes room on a GPU that is full."""
        limit = len(self.live) if self.saved.device == self.live.device else RESERVE_BYTES // 8
        return (piece for part in self._parts(contents) for piece in pieces(part, limit))

    def _copy_watched(self, source: Tensor, target: Tensor) -> None:
        for old, new in zip(self._pieces(target), self._pieces(source), strict=True):
            old.copy_(new)
        if self.beside is not None:
            target[self.beside] = source[self.beside.to(source.device)].to(target.device)


class Snapshot:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._regions: dict[tuple[int, int], Region] = {}

    @property
    def regions(self) -> list[Region]:
        """The latest come first, as they may have saved what was written to an earlier one."""
        return list(reversed(self._regions.values()))

    def watch(self, tensor: Tensor, whole_storage: bool = False) -> Region:
        """Save a tensor that is about to be written, unless it has been saved."""
        whole_storage = whole_storage or self.has_storage_of(tensor)
        live = memory_of(tensor, whole_storage)
        key = (live.data_ptr(), len(live))
        if key not in self._regions:
            self._regions[key] = Region(live, spare_copy(live))
        region = self._regions[key]
        region.layouts.add(_layout_of(tensor, tensor.data_ptr() - live.data_ptr()))
        return region

    def has_storage_of(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return (storage.data_ptr(), storage.nbytes()) in self._regions

    def region_of(self, tensor: Tensor) -> Region | None:
        """Find the earliest region that holds all of a tensor."""
        start, end = extent_of(tensor)
        for (first, size), region in self._regions.items():
            if first <= start and end <= first + size:
                return region
        return None

    def restore(self, regions: Iterable[Region] | None = None) -> None:
        for region in self.regions if regions is None else regions:
            if region.live.device != self._where:  # pinned memory, which no stream orders
                synchronize(self._where)
            region.restore()


def synchronize(where: torch.device) -> None:
    """Wait for the caller's stream alone: another may be busy for as long as it likes."""
    if where.type == "cuda":
        torch.cuda.current_stream(where).synchronize()


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Cover a tensor with views of at most `limit` elements."""
    if tensor.numel() <= limit:
        yield tensor
        return
    axis = next(axis for axis, extent in enumerate(tensor.shape) if extent > 1)
    for half in tensor.chunk(2, axis):
        yield from pieces(half, limit)


def digest(memory: Tensor) -> int:
    """Hash some bytes, with no copy. Unequal ones all but never give equal digests."""
    whole = len(memory) - len(memory) % (4 * DIGEST_COLUMNS)
    parts = [memory[whole:]]
    if whole:
        words = memory[:whole].view(torch.int32).view(-1, DIGEST_COLUMNS)
        parts += [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return hash(tuple(part.cpu().numpy().tobytes() for part in parts))


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """Give the address of a tensor's first byte, and the one after its last."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size()


def is_small_part(tensor: Tensor) -> bool:
    """Whether a tensor's storage is far larger than it is."""
    start, end = extent_of(tensor)
    return tensor.untyped_storage().nbytes() - (end - start) > MAX_SURROUNDINGS_BYTES


def memory_of(tensor: Tensor, whole_storage: bool = False) -> Tensor:
    """View a tensor's storage as bytes: all of it, or only the stretch that a small part spans."""
    storage = tensor.untyped_storage()
    start, end = 0, storage.nbytes()
    if is_small_part(tensor) and not whole_storage:
        start, end = (address - storage.data_ptr() for address in extent_of(tensor))
        start -= start % 16
    blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return blank.set_(storage, start, (end - start,), (1,))


def _layout_of(tensor: Tensor, first: int) -> Layout:
    item_bytes = tensor.element_size()
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    ordered = sorted(((step * item_bytes, n) for step, n in axes if step and n > 1), reverse=True)
    strides, shape = zip(*ordered, (1, item_bytes), strict=True)
    return Layout(shape, strides, first, item_bytes)


def is_alive(where: torch.device) -> bool:
    """Whether CUDA still works. After an illegal access, it refuses everything for good."""
    try:
        synchronize(where)
    except RuntimeError:
        return False
    return True
