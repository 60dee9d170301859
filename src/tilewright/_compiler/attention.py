"""Attention is spared the work that transformers adds to it under a trace.

Eagerly, transformers passes `is_causal` and shared heads as they are. Under a trace it builds a
mask, which stops a kernel from skipping the future, and then copies each key and value head once
for each of its query heads. A call that needs its mask goes to our op. This runs on Dynamo's graph,
before PyTorch has picked a kernel.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn.functional import scaled_dot_product_attention

from tilewright._compiler.masked_attention import Arguments, send_to_our_op, why_pytorchs
from tilewright._compiler.masks import Hidden, hidden_by
from tilewright._compiler.nodes import example, is_call, name_of, same_strides
from tilewright._core import ledger
from tilewright._gpu.probe import probe
from tilewright._torch.inductor import CHECKPOINT
from tilewright._torch.machinery import recording_operators
from tilewright._torch.symbolic import hint, is_fake, same

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
SYMBOLS = (torch.SymInt, torch.SymFloat, int, float)
ALL = slice(None)
NEW_AXIS = (("getitem", (ALL, ALL, None, ALL, ALL)), ("unsqueeze", 2))
# Only these may lie between a copy and the attention, so that nothing is written meanwhile.
VIEWS = ("getitem", "unsqueeze", "expand", "reshape", "contiguous", "size")


def simplify_attention(module: GraphModule) -> None:
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    homes = (getattr(node.target, "__module__", "") for graph in graphs for node in graph.nodes)
    # A model that has chosen its kernels may have ruled out the ones for another form.
    if "torch.nn.attention" not in homes:
        _simplify(module, cache(hidden_by))


def _simplify(module: GraphModule, hides: Callable[[Node], Hidden | None]) -> None:
    for node in list(module.graph.nodes):
        if is_call(node, CHECKPOINT):
            body = getattr(module, node.args[0].target)
            outer = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=False))
            _simplify(body, lambda mask, outer=outer: hides(outer.get(mask, mask)))  # type: ignore[misc]
        elif is_call(node, scaled_dot_product_attention) and _is_ours(node):
            given = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
            _simplify_call(node, given, hides)


def _simplify_call(node: Node, given: Arguments, hides: Callable[[Node], Hidden | None]) -> None:
    """Drop the mask, or else send the call to our op, or else only spare it the copied heads."""
    if _has_positive_scale(given):
        unmasked = _unmasked(given, hides)
        if unmasked is not given and _give_simplest(node, given, unmasked):
            ledger.note(ledger.REWRITTEN, "attention, without a mask that it does not need")
            return
    if given.get("attn_mask") is not None:
        shared = _with_shared_heads(given, node)
        if not (reason := why_pytorchs(node, shared)):
            _note_heads(given, shared)
            send_to_our_op(node, shared)
            return
        ledger.note(ledger.LEFT, f"attention with a mask, as {reason}")
    if _has_positive_scale(given):
        _give_simplest(node, given, given)


def _give_simplest(node: Node, given: Arguments, wanted: Arguments) -> bool:
    """Give a call these arguments, with shared heads if it can take them. Say if it changed."""
    for simpler in (_with_shared_heads(wanted, node), wanted):
        if simpler is not given and _can_replace(node, simpler):
            # What nothing reads any longer is dropped once the graph is functional.
            node.args, node.kwargs = (), simpler
            _note_heads(given, simpler)
            return True
    return False


def _note_heads(before: Arguments, after: Arguments) -> None:
    if after["key"] is not before["key"]:
        ledger.note(ledger.REWRITTEN, "attention, without copying its shared heads")


def _is_ours(node: Node) -> bool:
    """Inside a transform such as `torch.func.grad`, tensors are wrappers that we cannot read."""
    examples = [example(known) for known in (node, *node.all_input_nodes)]
    is_traced = all(is_fake(each) or isinstance(each, SYMBOLS) for each in examples)
    return is_traced and example(node).dim() == 4 and probe(example(node).device) is not None


def _has_positive_scale(given: Arguments) -> bool:
    """A causal kernel scales after it hides, and would make NaN of its minus infinities."""
    scale = given.get("scale")
    return scale is None or (isinstance(scale, int | float) and scale > 0)


def _unmasked(given: Arguments, hides: Callable[[Node], Hidden | None]) -> Arguments:
    if (mask := given.get("attn_mask")) is None or given.get("is_causal"):
        return given
    hidden, lengths = hides(mask), [example(given[name]).shape[-2] for name in ("query", "key")]
    is_square = same(lengths, lengths[::-1]) and same(example(mask).shape[-2:], lengths)
    if hidden == "nothing" or (hidden and is_square):
        return given | {"attn_mask": None, "is_causal": hidden != "nothing"}
    return given


def _with_shared_heads(given: Arguments, node: Node) -> Arguments:
    key, value = (_before_repeat(given[name], node) for name in ("key", "value"))
    if not (key and value):
        return given
    # Their lengths are equal in any call, though a cache's may be two symbols.
    if not same(*((*example(each).shape[:2], example(each).shape[3]) for each in (key, value))):
        return given
    return given | {"key": key, "value": value, "enable_gqa": True}


def _before_repeat(node: Node, attention: Node) -> Node | None:
    """`node` is `heads[:, :, None].expand(...).reshape(...)`, as `repeat_kv` has it."""
    chain = [node]
    while name_of(chain[-1]) in VIEWS and len(chain[-1].users) == 1:
        chain.append(chain[-1].all_input_nodes[0])
    chain = chain[name_of(node) == "contiguous" :]
    if len(chain) < 4 or [name_of(step) for step in chain[:2]] != ["reshape", "expand"]:
        return None
    expanded, added, heads = chain[1:4]
    if (name_of(added), *added.args[1:]) not in NEW_AXIS or example(heads).dim() != 4:
        return None
    batch, count, length, size = example(heads).shape
    repeats, step = example(expanded).shape[2], node
    while step is not attention and name_of(step) in VIEWS:
        step = step.next
    shapes = (*example(expanded).shape, *example(node).shape)
    wanted = (batch, count, repeats, length, size, batch, count * repeats, length, size)
    return heads if step is attention and same(shapes, wanted) else None


def _can_replace(node: Node, arguments: Arguments) -> bool:
    """PyTorch must have a fused kernel for these arguments, which gives the same layout."""
    wanted = example(node)

    def sample(given: Node) -> Any:
        """Its sizes are plain numbers, as the unfused form would tie the trace to them."""
        if not isinstance(fake := example(given), Tensor):
            return hint(fake) if isinstance(fake, torch.SymInt) else 0.0
        dtype = wanted.dtype if fake.is_floating_point() else fake.dtype  # as under autocast
        sizes, strides = ([*map(hint, axes)] for axes in (fake.shape, fake.stride()))
        made = fake.new_empty_strided(sizes, strides, dtype=dtype)
        return made.requires_grad_(fake.requires_grad)

    with wanted.fake_mode, recording_operators() as operators:
        samples: Any = map_arg(arguments, sample)
        try:
            result = scaled_dot_product_attention(**samples)
        except RuntimeError:  # the user has switched off the kernels that would do
            return False
        is_fused = any("scaled_dot_product" in name and "math" not in name for name in operators)
        return is_fused and same_strides(result, sample(node))
