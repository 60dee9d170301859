"""A card needs room to tune a problem."""

import torch

from tilewright._core.device import MIB, Device
from tilewright._core.errors import ArgumentError

GIB = 1024 * MIB


def free_bytes(where: torch.device, wanted_bytes: float) -> float:
    """PyTorch could allocate this much. If `wanted_bytes` is plainly there, that is the answer."""
    if where.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(where)
    try:
        allowed = total * torch.cuda.get_per_process_memory_fraction(where)
        if free >= wanted_bytes and allowed >= total:
            return free
        reserved, allocated = torch.cuda.memory_reserved(where), torch.cuda.memory_allocated(where)
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return free
    return min(free + reserved, allowed) - allocated


def check_memory(subject: str, needed: int, device: Device, where: torch.device | None) -> None:
    free = free_bytes(where, needed) if where and where.type == "cuda" else device.memory_bytes
    if needed > free:
        raise ArgumentError(
            f"{subject} is too large: it needs {needed / GIB:.1f} GiB to tune, and {device.name} "
            f"has {free / GIB:.1f} GiB free"
        )
