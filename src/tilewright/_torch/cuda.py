"""These reach CUDA more quickly than `torch.cuda` does, or where it does not reach at all."""

from typing import Any

import torch
from torch import Tensor

_c: Any = torch._C  # a build for CPUs lacks these

# The public forms add Python frames or build a Stream, which takes longer than a launch.
current_device = getattr(_c, "_cuda_getDevice", int)
current_stream = getattr(_c, "_cuda_getCurrentRawStream", int)
is_capturing = getattr(_c, "_cuda_isCurrentStreamCapturing", bool)
# `torch.empty` takes as long as a launch. Inductor's allocator skips the dispatcher.
empty_strided = getattr(_c._dynamo.guards, "_empty_strided_cuda", None)
# Nothing public keeps a GPU busy for a number of clocks without touching its memory.
sleep: Any = torch.cuda._sleep


def bytes_at(address: int, size: int, where: torch.device) -> Tensor:
    """Nothing public views memory of which only the address is known."""
    storage = _c._construct_storage_from_data_pointer(address, where, size)
    return torch.empty(0, dtype=torch.uint8, device=where).set_(storage)
