"""This tells what an attention mask hides, where that does not depend on the graph's inputs."""

import operator
from typing import Any, Literal

import torch
from torch.fx import Interpreter, Node

from tilewright._compiler.nodes import example, is_call, name_of
from tilewright._torch.inductor import KERNEL_LAUNCH
from tilewright._torch.machinery import without_modes
from tilewright._torch.symbolic import same
from tilewright._torch.tensors import was_written

Hidden = Literal["nothing", "the future"]

# A mask is computed ahead only from these, which draw nothing at random.
PURE = {"arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu", "to", "bool"}
PURE |= {"getitem", "unsqueeze", "expand", "view", "reshape", "add", "sub", "diff", "cumsum"}
PURE |= {"eq", "ne", "le", "lt", "ge", "gt", "and", "or", "invert"}


def hidden_by(mask: Node) -> Hidden | None:
    """The result is None for any other mask, and for one that is not known."""
    if example(mask).dtype is not torch.bool or example(mask).dim() < 2:
        return None
    sources = _sources(mask)
    tensors = [node for node in sources if isinstance(example(node), torch.Tensor)]
    if any(name_of(node) not in PURE or _may_have_changed(node) for node in tensors):
        return None
    if len(tensors) < len(sources):  # some sizes are symbolic
        return "the future" if _compares_positions(mask) else None
    with without_modes():
        interpreter = Interpreter(mask.graph.owning_module, garbage_collect_values=False)
        for node in sources:
            interpreter.env[node] = interpreter.run_node(node)
        seen = interpreter.env[mask]
        if seen.all():
            return "nothing"
        past = seen.new_ones(seen.shape[-2:]).tril()
        return "the future" if (seen == past).all() else None


def _sources(mask: Node) -> list[Node]:
    """A size is not followed back to the tensor that it was taken from."""
    found = [mask]
    for node in found:
        if isinstance(example(node), torch.Tensor):
            found += [given for given in node.all_input_nodes if given not in found]
    return sorted(found)


def _may_have_changed(node: Node) -> bool:
    """A user's Triton kernel writes without telling PyTorch."""
    return was_written(example(node)) or any(is_call(user, KERNEL_LAUNCH) for user in node.users)


def _compares_positions(mask: Node) -> bool:
    """The mask is `arange(keys) <= arange(queries)[:, None]`, whatever those sizes are."""
    *_, queries, keys = example(mask).shape
    while name_of(mask) == "expand":
        mask = mask.all_input_nodes[0]
    if mask.target is not operator.le or not all(map(_counts_from_zero, mask.args)):
        return False
    key, query = (example(node) for node in mask.args)
    lengths = (key.numel(), *key.shape[-1:], query.numel(), *query.shape[-2:])
    return same(lengths, (keys, keys, queries, queries, 1))


def _counts_from_zero(node: Any) -> bool:
    while name_of(node) in ("getitem", "add"):
        source, other = node.args
        axes = other if isinstance(other, tuple) else (other,)
        keeps = [0] if name_of(node) == "add" else [None, slice(None)]
        if node.kwargs or not all(axis in keeps for axis in axes):
            return False
        node = source
    is_range = name_of(node) == "arange" and len(node.args) == 1
    return is_range and node.kwargs.keys() <= {"device"}
