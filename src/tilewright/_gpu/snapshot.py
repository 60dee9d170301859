"""A `Snapshot` keeps a copy of the memory that trials write, and puts it back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._core.device import MIB
from tilewright._gpu.capacity import free_bytes

# A kernel gets an address, not a view, so it may write anywhere in the storage. Only a slice of
# something far larger, such as one layer of a KV cache, is taken at its word.
MAX_SURROUNDINGS_BYTES = 256 * MIB
RESERVE_BYTES = 32 * MIB
DIGEST_COLUMNS = 1021  # a prime, so that no tile lines up with it


def spare_copy(memory: Tensor) -> Tensor:
    """The copy is on the host if the GPU is short of room."""
    wanted_bytes = 2 * memory.nbytes + RESERVE_BYTES
    if free_bytes(memory.device, wanted_bytes) >= wanted_bytes:
        try:
            return memory.clone()
        except torch.OutOfMemoryError:
            pass
    return memory.to("cpu", copy=True)


class Layout(NamedTuple):
    """A layout lists a tensor's bytes in a region, in the order of their addresses."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first: int
    item_bytes: int


@dataclass(eq=False)
class Region:
    """A region is a storage, or a stretch of a large one. Other threads may be using it, so only
    the watched tensors, and what the kernel writes beside them, are ever written.
    """

    live: Tensor  # bytes; writing to it leaves the caller's version counters alone
    saved: Tensor
    reread: bool = False  # what one launch leaves here may change what the next does
    layouts: set[Layout] = field(default_factory=set)  # of the watched tensors
    strays: Tensor | None = None  # indices of the bytes that a kernel writes beside them

    @property
    def has_surroundings(self) -> bool:
        """It is a whole storage, and no one tensor covers it."""
        is_covered = any(p.is_contiguous() and p.nbytes == len(self.live) for p in self._parts())
        return not is_covered and len(self.live) == self.live.untyped_storage().nbytes()

    def view(self, tensor: Tensor, contents: Tensor) -> Tensor:
        """The result is `tensor` as it lies in a copy of this region."""
        offset_bytes = tensor.data_ptr() - self.live.data_ptr() + contents.storage_offset()
        blank = torch.empty(0, dtype=tensor.dtype, device=contents.device)
        offset = int(offset_bytes) // tensor.element_size()
        return blank.set_(contents.untyped_storage(), offset, tensor.shape, tensor.stride())

    def restore(self) -> None:
        self._copy_parts(self.saved, self.live)
        if self.strays is not None:
            saved = self.saved[self.strays.to(self.saved.device)]
            self.live[self.strays] = saved.to(self.live.device)

    def fill(self, byte: int) -> None:
        for part in self._parts():
            part.fill_(byte)

    def is_unchanged(self) -> bool:
        pairs = zip(self._pieces(self.live), self._pieces(self.saved), strict=True)
        return all(torch.equal(live, saved.to(live.device)) for live, saved in pairs)

    def private_copy(self) -> Tensor:
        """The copy has the watched tensors as they are now, amid their first surroundings."""
        live, lead = self.live, self.live.data_ptr() % 16
        memory = live.new_empty(lead + len(live), pin_memory=live.is_pinned())
        self._copy_parts(live, copy := memory[lead:].copy_(self.saved))
        return copy

    def note_strays(self, copy: Tensor) -> None:
        """`copy` is a private one that a kernel has run on."""
        changed = copy != self.saved.to(copy.device)
        for part in self._parts(changed):
            part.fill_(False)
        # An element's other bytes may change in another launch, whose atomics round differently.
        item_bytes = gcd(len(copy), *(layout.item_bytes for layout in self.layouts))
        elements = changed.view(-1, item_bytes)
        elements |= elements.any(dim=1, keepdim=True)
        if self.strays is not None:
            changed[self.strays] = True
        if changed.any():
            self.strays = changed.nonzero().flatten()

    def _parts(self, contents: Tensor | None = None) -> Iterator[Tensor]:
        contents = self.live if contents is None else contents
        for shape, strides, first, _ in self.layouts:
            yield contents.as_strided(shape, strides, contents.storage_offset() + first)

    def _pieces(self, contents: Tensor) -> Iterator[Tensor]:
        """A copy from the host takes room on the GPU, of which there is then little."""
        limit = len(self.live) if self.saved.device == self.live.device else RESERVE_BYTES // 8
        return (piece for part in self._parts(contents) for piece in pieces(part, limit))

    def _copy_parts(self, source: Tensor, target: Tensor) -> None:
        for old, new in zip(self._pieces(target), self._pieces(source), strict=True):
            old.copy_(new)


class Snapshot:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._regions: dict[tuple[int, int], Region] = {}

    def watch(self, tensor: Tensor, reread: bool) -> Region:
        """Memory must be as it was at the start."""
        live = memory_of(tensor)
        key = (live.data_ptr(), len(live))
        if key not in self._regions:
            self._regions[key] = Region(live, spare_copy(live))
        region = self._regions[key]
        region.reread |= reread
        region.layouts.add(_layout_of(tensor, tensor.data_ptr() - live.data_ptr()))
        return region

    def restore(self, regions: Iterable[Region] | None = None) -> None:
        for region in self._regions.values() if regions is None else regions:
            if region.live.device != self._where:  # pinned memory, which no stream orders
                synchronize(self._where)
            region.restore()

    def restore_reread(self) -> None:
        self.restore(region for region in self._regions.values() if region.reread)


def synchronize(where: torch.device) -> None:
    """Only the caller's stream is waited for: another may be busy for as long as it likes."""
    if where.type == "cuda":
        torch.cuda.current_stream(where).synchronize()


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """These views cover the tensor, each with at most `limit` elements."""
    if tensor.numel() <= limit:
        yield tensor
        return
    axis = next(axis for axis, extent in enumerate(tensor.shape) if extent > 1)
    for half in tensor.chunk(2, axis):
        yield from pieces(half, limit)


def digest(memory: Tensor) -> int:
    """Equal bytes give equal digests, and others all but never do. No copy is made."""
    whole = len(memory) - len(memory) % (4 * DIGEST_COLUMNS)
    parts = [memory[whole:]]
    if whole:
        words = memory[:whole].view(torch.int32).view(-1, DIGEST_COLUMNS)
        parts += [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return hash(tuple(part.cpu().numpy().tobytes() for part in parts))


def memory_of(tensor: Tensor) -> Tensor:
    """A kernel that is given the tensor may write these bytes."""
    storage, item_bytes = tensor.untyped_storage(), tensor.element_size()
    first = int(tensor.storage_offset()) * item_bytes
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, end = first - first % 16, first + (reach + 1) * item_bytes
    if storage.nbytes() - (end - start) <= MAX_SURROUNDINGS_BYTES:
        start, end = 0, storage.nbytes()
    blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return blank.set_(storage, start, (end - start,), (1,))


def _layout_of(tensor: Tensor, first: int) -> Layout:
    item_bytes = tensor.element_size()
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    ordered = sorted(((step * item_bytes, n) for step, n in axes if step and n > 1), reverse=True)
    strides, shape = zip(*ordered, (1, item_bytes), strict=True)
    return Layout(shape, strides, first, item_bytes)


def is_alive(where: torch.device) -> bool:
    """After an illegal access, CUDA refuses everything until the process ends."""
    try:
        synchronize(where)
    except RuntimeError:
        return False
    return True
