"""This tells what an attention mask hides, where that does not depend on the graph's inputs."""

import operator
import re
from typing import Any, Literal

import torch
from torch.fx import Interpreter, Node

from tilewright._compiler.nodes import example, is_call, name_of
from tilewright._torch.inductor import CHECKPOINT
from tilewright._torch.machinery import without_modes
from tilewright._torch.symbolic import is_fake, same
from tilewright._torch.tensors import may_alias, tree_leaves, was_written

Hidden = Literal["nothing", "the future"]

# A mask is computed ahead only from these, which draw nothing at random.
PURE = {"arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu", "to", "bool"}
PURE |= {"getitem", "unsqueeze", "expand", "view", "reshape", "add", "sub", "diff", "cumsum"}
PURE |= {"eq", "ne", "le", "lt", "ge", "gt", "and", "or", "invert"}

PYTORCHS_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")
# Python's, which write nothing. Its others, such as `+=`, write their first operand.
OPERATORS = {"getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "matmul"}
OPERATORS |= {"eq", "ne", "le", "lt", "ge", "gt", "and", "or", "xor", "invert"}
SIZES = ("size", "numel", "dim", "stride")
SILENT_WRITERS = re.compile(r"^_|_norm")  # private functions, and norms with running statistics


def hidden_by(mask: Node) -> Hidden | None:
    """The result is None for any other mask, and for one that is not known."""
    if example(mask).dtype is not torch.bool or example(mask).dim() < 2:
        return None
    sources = _sources(mask)
    tensors = [node for node in sources if isinstance(example(node), torch.Tensor)]
    if not all(name_of(node) in PURE and _is_only_read(node) for node in tensors):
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


def _is_only_read(node: Node, may_be_returned: bool = True) -> bool:
    """Whether the tensor, and every view of it, goes only to calls that are known not to write."""
    if any(was_written(tensor) for tensor in _tensors_of(node)):
        return False
    for user in node.users:
        if user.op == "output":
            is_safe = may_be_returned
        elif is_call(user, CHECKPOINT):
            body = getattr(user.graph.owning_module, user.all_input_nodes[0].target)  # type: ignore[arg-type]
            pairs = zip(user.args[1:], body.graph.find_nodes(op="placeholder"), strict=True)
            is_safe = all(_is_only_read(inner, False) for outer, inner in pairs if outer is node)
        else:
            is_safe = _reads(user, node)
            if is_safe and any(
                may_alias(a, b) for a in _tensors_of(user) for b in _tensors_of(node)
            ):
                is_safe = _is_only_read(user, may_be_returned)
        if not is_safe:
            return False
    return True


def _reads(user: Node, node: Node) -> bool:
    """PyTorch's public functions name the argument that they write, or count the write.

    Anything else may write without a trace: a custom operator, a Triton kernel, or `.data`.
    """
    if not all(map(is_fake, _tensors_of(user))) or "out" in user.kwargs:
        return False
    home = getattr(user.target, "__module__", None)
    name = user.target if isinstance(user.target, str) else getattr(user.target, "__name__", "_")
    is_first = user.args[:1] == (node,) or not user.args
    if home == "_operator" or name.startswith("__"):
        return name.strip("_") in OPERATORS or not is_first
    if user.op != "call_method" and home not in PYTORCHS_MODULES:
        return False
    if name.endswith("_"):
        return not is_first
    # An address or a storage would lead to the memory too.
    return (bool(_tensors_of(user)) or name in SIZES) and not SILENT_WRITERS.search(name)


def _tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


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
