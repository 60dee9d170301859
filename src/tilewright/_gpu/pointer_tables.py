"""A kernel may reach memory through addresses that it is given as integers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilewright._gpu.cuda_driver import is_known_memory
from tilewright._torch.cuda import bytes_at

ADDRESSES = range(2**32, 2**57)  # no allocation lies outside these
PAGE_BYTES = 4096


class CannotRestoreError(Exception):
    """What a trial would write could not be undone, so there must be no trial."""


def pointed_at(arguments: Iterable[Any], where: torch.device) -> list[Tensor]:
    """Find the live blocks of PyTorch's that hold a 64-bit address from among the arguments.

    An address of any other memory that the GPU can write raises CannotRestoreError.
    """
    addresses, blocks = _addresses_among(arguments), []
    is_foreign = np.ones(len(addresses), bool)
    for segment in _segments(where) if len(addresses) else ():
        extent = segment["address"], segment["address"] + segment["total_size"]
        is_foreign[slice(*np.searchsorted(addresses, extent))] = False
        for block in segment["blocks"]:
            start, size = block["address"], block["requested_size"]
            below, up_to_end = np.searchsorted(addresses, (start, start + size))
            if block["state"] == "active_allocated" and below < up_to_end:
                blocks.append(bytes_at(start, size, where))
    _, firsts = np.unique(addresses[is_foreign] // PAGE_BYTES, return_index=True)
    is_nvidia = where.type == "cuda" and not torch.version.hip
    if is_nvidia and any(map(is_known_memory, addresses[is_foreign][firsts].tolist())):
        raise CannotRestoreError("it writes through addresses outside PyTorch's memory on its GPU")
    return blocks


def _addresses_among(arguments: Iterable[Any]) -> NDArray[np.int64]:
    tables = [np.zeros(0, np.int64)]
    for value in arguments:
        if type(value) is int and value in ADDRESSES:
            tables.append(np.array([value]))
        elif isinstance(value, Tensor) and value.dtype in (torch.int64, torch.uint64):
            entries = value.view(torch.int64)
            is_address = (entries >= ADDRESSES.start) & (entries < ADDRESSES.stop)
            tables.append(entries[is_address].cpu().numpy())
    return np.unique(np.concatenate(tables))


def _segments(where: torch.device) -> list[Any]:
    try:
        segments = torch.cuda.memory_snapshot() if where.type == "cuda" else []
    except RuntimeError:
        raise CannotRestoreError(
            "it writes through a table of addresses, and this allocator cannot say where they lead"
        ) from None
    return [segment for segment in segments if segment["device"] == where.index]
