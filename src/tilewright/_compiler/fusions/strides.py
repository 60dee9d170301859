"""Puts a fused product's output in the place of a result that may have other strides.

A partial rotary embedding ends in a `cat`, which lays its result out head by head, where ours lies
token by token. Attention reads either. Every other reader gets a copy with the strides it knows.
"""

import operator

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright._compiler.fusions.match import readers
from tilewright._compiler.nodes import Builder, aten, is_attention, is_call, same_strides, value
from tilewright._torch.symbolic import same
from tilewright._torch.tensors import memory_format_of


def can_stand_for(output: Node, result: Node) -> bool:
    ours, theirs = value(output), value(result)
    if ours.dtype is not theirs.dtype or not same(ours.shape, theirs.shape):
        return False
    return _lie_alike(output, result) or is_call(result, aten.cat.default)


def needs_copy(output: Node, result: Node) -> bool:
    if _lie_alike(output, result):
        return False
    return not all(_takes_ours(user, output, result) for user in result.users)


def stand_in(output: Node, result: Node) -> None:
    if needs_copy(output, result):
        result.replace_all_uses_with(output, lambda user: _takes_ours(user, output, result))
        layout = memory_format_of(value(result))
        output = Builder(result)(aten.clone.default, output, memory_format=layout)
    result.replace_all_uses_with(output)


def _lie_alike(output: Node, result: Node) -> bool:
    """Some columns of a wider product have gaps between their rows, which nothing relies on."""
    theirs = value(result)
    with theirs.fake_mode:
        return same_strides(value(output), torch.empty_like(theirs))


def _takes_ours(user: Node, output: Node, result: Node) -> bool:
    """Attention's result may lie as its queries do. Then nothing may read it but a copy."""
    if not is_attention(user):
        return False
    args, kwargs = map_arg((user.args, user.kwargs), lambda n: value(output if n is result else n))
    with value(result).fake_mode:
        pairs = zip(user.target(*args, **kwargs), value(user), strict=True)  # type: ignore[operator]
    if all(same_strides(new, old) for new, old in pairs if isinstance(old, torch.Tensor)):
        return True
    views = (operator.getitem, aten.permute.default, aten.reshape.default)
    return all(map(_copies_in_order, readers(user, *views)))


def _copies_in_order(node: Node) -> bool:
    layout = node.kwargs.get("memory_format")
    return is_call(node, aten.clone.default) and layout is torch.contiguous_format
