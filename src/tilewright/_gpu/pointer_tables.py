"""A kernel may reach memory through addresses that it is given as integers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright._torch.cuda import bytes_at

MAX_TABLE_ENTRIES = 2**20


class CannotRestoreError(Exception):
    """What a trial would write could not be undone, so there must be no trial."""


def pointed_at(arguments: Iterable[Any], where: torch.device) -> Iterator[Tensor]:
    """These live blocks of PyTorch's hold a 64-bit address from among the arguments."""
    tables = [np.zeros(0, np.int64)]
    for value in arguments:
        if type(value) is int and 0 < value < 2**63:
            tables.append(np.array([value]))
        elif isinstance(value, Tensor) and value.dtype in (torch.int64, torch.uint64):
            entries = value.flatten()[:MAX_TABLE_ENTRIES]
            tables.append(entries.cpu().numpy().astype(np.int64))
    addresses = np.sort(np.concatenate(tables))
    try:
        segments = torch.cuda.memory_snapshot() if where.type == "cuda" else ()
    except RuntimeError:
        raise CannotRestoreError(
            "it writes through a table of addresses, and this allocator cannot say where they lead"
        ) from None
    for segment in segments:
        for block in segment["blocks"] if segment["device"] == where.index else ():
            start, size = block["address"], block["requested_size"]
            below, up_to_end = np.searchsorted(addresses, (start, start + size))
            if block["state"] == "active_allocated" and below < up_to_end:
                yield bytes_at(start, size, where)
