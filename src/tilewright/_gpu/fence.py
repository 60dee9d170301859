"""Catches a kernel that writes outside its tensors, which CUDA itself seldom notices."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tilewright._core.device import MIB
from tilewright._gpu.snapshot import Snapshot, synchronize

FENCE_BYTES = MIB
# Modest numbers in every float type, so that arithmetic on them shows. Each storage gets another,
# so that a copy from one fence to the next shows too.
PATTERNS = range(0x31, 0x41)


class Fences:
    """Copies of storages, each with a stretch of known bytes before and after it."""

    def __init__(self, where: torch.device) -> None:
        self._where, self._snapshot = where, Snapshot(where)
        self._copies: dict[int, Tensor] = {}  # by the address of the original

    def moved(self, tensor: Tensor) -> Tensor:
        """Give a tensor as it lies in the fenced copy of its storage."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._copies:
            original = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            pattern = PATTERNS[len(self._copies) % len(PATTERNS)]
            copy = original.new_full((len(original) + 2 * FENCE_BYTES,), pattern)
            copy[FENCE_BYTES:-FENCE_BYTES] = original
            self._copies[storage.data_ptr()] = copy
            self._snapshot.watch(copy[:1], whole_storage=True)
        offset = FENCE_BYTES // tensor.element_size() + int(tensor.storage_offset())
        memory = self._copies[storage.data_ptr()].untyped_storage()
        return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())

    def hold(self, outputs: Iterable[Tensor]) -> bool:
        """Whether nothing has been written but these tensors, which `moved` has made."""
        synchronize(self._where)
        for output in outputs:
            self._snapshot.watch(output)
        self._snapshot.restore()
        regions = self._snapshot.regions
        return all(torch.equal(r.live, r.saved.to(r.live.device)) for r in regions)
