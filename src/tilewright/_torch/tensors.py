"""These read and set properties of tensors that PyTorch does not expose."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, _prims_common
from torch.utils import _pytree

# These follow PyTorch's own rules for formats, and tie no trace to its sizes.
memory_format_of = _prims_common.suggest_memory_format
is_surely_contiguous = _prims_common.is_contiguous_for_memory_format_or_false
# Only this registry knows the containers that models take and return.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def guard_for(*tensors: Tensor, every_stride: bool = True) -> Callable[..., bool]:
    """Dynamo's guard checks all their properties in one call, in C++. None may come twice.

    Without `every_stride`, an axis of one element may have any.
    """
    sizes = strides = None  # which stands for the tensors' own
    if not every_stride and not any(tensor.is_nested for tensor in tensors):
        sizes = [list(tensor.shape) for tensor in tensors]
        strides = [_strides_in_use(tensor) for tensor in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards  # its stub leaves out the tensors
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def _strides_in_use(tensor: Tensor) -> list[int | None]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [None if size == 1 else stride for size, stride in axes]


@contextmanager
def keeping_versions(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Leave tensors' version counters as they were, whatever the block writes.

    Autograd would refuse a saved tensor that has been written, even if it was put back.
    """
    versioned = tuple(tensor for tensor in tensors if not tensor.is_inference())
    versions = tuple(tensor._version for tensor in versioned)
    try:
        yield
    finally:
        torch._C._autograd._unsafe_set_version_counter(versioned, versions)


def is_contiguous(fake: torch.Tensor) -> bool:
    """It must be so for all values of its symbolic sizes."""
    return bool(is_surely_contiguous(fake, memory_format=torch.contiguous_format))


def may_alias(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def was_written(fake: torch.Tensor) -> bool:
    """It, or a view of the same memory, has been changed in place, or cannot say."""
    return fake.is_inference() or fake._version > 0
