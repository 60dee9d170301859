"""A fake tensor has a device and no memory. Only a private mode makes one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode


@contextmanager
def faked(model: nn.Module, where: torch.device) -> Iterator[None]:
    """The model's tensors become fakes on that device, and so does every tensor made inside."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, old in [*module.named_parameters(recurse=False)]:
                fake = torch.empty(old.shape, dtype=old.dtype, device=where)
                setattr(module, name, nn.Parameter(fake, requires_grad=False))
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=where))
        yield
