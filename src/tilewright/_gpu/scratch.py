"""A kernel that makes its own TMA descriptors needs memory for them, which Triton asks for."""

import torch
import triton


def allocate_scratch_on(where: torch.device) -> None:
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=where))
