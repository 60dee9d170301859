"""A value reaches the backward pass of a call by way of autograd's nodes, in whichever thread."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

KEY = "tilewright"
_running_node: Any = torch._C._current_autograd_node


def carrying(value: Any, function: Callable[..., Any], *args: Any) -> Any:
    """This calls `function`, which returns a sequence, and marks the nodes that it makes."""
    first = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    results = function(*args)
    nodes: list[Any] = [result.grad_fn for result in results if isinstance(result, Tensor)]
    for node in nodes:
        # A leaf's node has the highest number of all, and nothing to run.
        is_new = node is not None and node._sequence_nr() >= first and node.next_functions
        if is_new and KEY not in node.metadata:
            node.metadata[KEY] = value
            nodes += [earlier for earlier, _ in node.next_functions]
    return results


def is_in_backward() -> bool:
    return _running_node() is not None


def leaf_being_accumulated() -> Tensor | None:
    """Give the leaf whose `.grad` autograd is about to set, if that is the node that is running."""
    return getattr(_running_node(), "variable", None)


def carried() -> Any:
    """The result is None unless a node that was marked is running."""
    return None if (node := _running_node()) is None else node.metadata.get(KEY)
