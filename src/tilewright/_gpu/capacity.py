"""Whether a card has room to tune a problem."""

import torch

from tilewright._core.device import MIB, Device
from tilewright._core.errors import ArgumentError

GIB = 1024 * MIB


def check_memory(subject: str, needed: int, device: Device, where: torch.device | None) -> None:
    free = device.memory_bytes
    if where and where.type == "cuda":
        cached = torch.cuda.memory_reserved(where) - torch.cuda.memory_allocated(where)
        free = torch.cuda.mem_get_info(where)[0] + cached
    if needed > free:
        raise ArgumentError(
            f"{subject} is too large: it needs {needed / GIB:.1f} GiB to tune, and {device.name} "
            f"has {free / GIB:.1f} GiB free"
        )
