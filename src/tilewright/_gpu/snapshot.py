"""Keeps a copy of the memory that trials write, and puts it back."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright._core.device import MIB

# A kernel gets an address, not a view, so it may write anywhere in the storage. Only a slice of
# something far larger, such as one layer of a KV cache, is taken at its word.
MAX_SURROUNDINGS_BYTES = 256 * MIB
RESERVE_BYTES = 32 * MIB
DIGEST_COLUMNS = 1021  # a prime, so that no tile lines up with it


def free_bytes(where: torch.device, wanted_bytes: float) -> float:
    """What PyTorch could allocate, or at least `wanted_bytes` if that is plainly there."""
    if where.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(where)
    allowed = total * torch.cuda.get_per_process_memory_fraction(where)
    if free >= wanted_bytes and allowed >= total:
        return free
    reserved, allocated = torch.cuda.memory_reserved(where), torch.cuda.memory_allocated(where)
    return min(free + reserved, allowed) - allocated


def spare_copy(memory: Tensor) -> Tensor:
    """On the host, if the GPU is short of room."""
    wanted_bytes = 2 * memory.nbytes + RESERVE_BYTES
    if free_bytes(memory.device, wanted_bytes) >= wanted_bytes:
        try:
            return memory.clone()
        except torch.OutOfMemoryError:
            pass
    return memory.to("cpu", copy=True)


@dataclass
class Region:
    live: Tensor  # bytes; writing to it leaves the caller's version counters alone
    saved: Tensor
    reread: bool  # what one launch leaves here may change what the next does

    def view(self, tensor: Tensor, contents: Tensor) -> Tensor:
        """`tensor` as it lies in a copy of this region."""
        offset_bytes = tensor.data_ptr() - self.live.data_ptr() + contents.storage_offset()
        blank = torch.empty(0, dtype=tensor.dtype, device=contents.device)
        offset = int(offset_bytes) // tensor.element_size()
        return blank.set_(contents.untyped_storage(), offset, tensor.shape, tensor.stride())


class Snapshot:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._regions: dict[tuple[int, int], Region] = {}

    def watch(self, tensor: Tensor, reread: bool) -> Region:
        """Memory must be as it was at the start."""
        live = _memory_of(tensor)
        key = (live.data_ptr(), len(live))
        if key not in self._regions:
            self._regions[key] = Region(live, spare_copy(live), reread)
        self._regions[key].reread |= reread
        return self._regions[key]

    def restore(self, regions: Iterable[Region] | None = None) -> None:
        for region in self._regions.values() if regions is None else regions:
            if region.live.device != self._where:  # pinned memory, which no stream orders
                synchronize(self._where)
            region.live.copy_(region.saved)

    def restore_reread(self) -> None:
        self.restore(region for region in self._regions.values() if region.reread)


def synchronize(where: torch.device) -> None:
    if where.type == "cuda":
        torch.cuda.synchronize(where)


def digest(memory: Tensor) -> int:
    """Equal for equal bytes, and all but certain to differ otherwise. Two passes, and no copy."""
    whole = len(memory) - len(memory) % (4 * DIGEST_COLUMNS)
    parts = [memory[whole:]]
    if whole:
        words = memory[:whole].view(torch.int32).view(-1, DIGEST_COLUMNS)
        parts += [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return hash(tuple(part.cpu().numpy().tobytes() for part in parts))


def _memory_of(tensor: Tensor) -> Tensor:
    storage, item_bytes = tensor.untyped_storage(), tensor.element_size()
    first = int(tensor.storage_offset()) * item_bytes
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, end = first - first % 16, first + (reach + 1) * item_bytes
    if storage.nbytes() - (end - start) <= MAX_SURROUNDINGS_BYTES:
        start, end = 0, storage.nbytes()
    blank = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return blank.set_(storage, start, (end - start,), (1,))
