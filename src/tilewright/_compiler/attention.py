"""Attention is spared the work that transformers adds to it under a trace.

Eagerly, transformers passes `is_causal` and shared heads as they are. Under a trace it builds a
mask, which stops a kernel from skipping the future, and then copies each key and value head once
for each of its query heads. This runs on Dynamo's graph, before PyTorch has picked a kernel.
"""

from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn.functional import scaled_dot_product_attention

from tilewright._compiler.masks import hidden_by
from tilewright._compiler.nodes import example, is_call, name_of, same_strides
from tilewright._gpu.probe import probe
from tilewright._torch.symbolic import same

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))
# Only these may lie between a copy and the attention, so that nothing is written meanwhile.
VIEWS = ("getitem", "unsqueeze", "expand", "reshape", "contiguous", "size")
# Beyond these, shared heads would take PyTorch's unfused kernel.
MIN_CAPABILITY, MAX_HEAD_SIZE = 80, 256

Arguments = dict[str, Any]


def simplify_attention(module: GraphModule) -> None:
    nodes = list(module.graph.nodes)
    if any(getattr(node.target, "__module__", "") == "torch.nn.attention" for node in nodes):
        return  # the model has chosen its kernels, which may not take another form
    hides, is_changed = cache(hidden_by), False
    for node in (node for node in nodes if is_call(node, scaled_dot_product_attention)):
        given = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
        if probe(example(node).device) and example(node).dim() == 4:
            is_changed |= _replace(node, given, _unmasked(given, hides))
    if is_changed:
        module.recompile()


def _unmasked(given: Arguments, hides: Any) -> Arguments:
    if (mask := given.get("attn_mask")) is None or given.get("is_causal"):
        return given
    hidden, lengths = hides(mask), [example(given[name]).shape[-2] for name in ("query", "key")]
    is_square = same(lengths, lengths[::-1]) and same(example(mask).shape[-2:], lengths)
    if hidden == "nothing" or (hidden and is_square):
        return given | {"attn_mask": None, "is_causal": hidden != "nothing"}
    return given


def _replace(node: Node, given: Arguments, wanted: Arguments) -> bool:
    key, value = (_before_repeat(given[name], node) for name in ("key", "value"))
    if key and value and same(example(key).shape, example(value).shape):
        if _is_one_step(wanted, key):
            return _as_rows(node, wanted | {"key": key, "value": value})
        if wanted.get("attn_mask") is None and _takes_shared_heads(example(key)):
            wanted = wanted | {"key": key, "value": value, "enable_gqa": True}
    if wanted is given or not same_strides(
        _run(scaled_dot_product_attention, wanted), example(node)
    ):
        return False
    node.args, node.kwargs = (), wanted  # what is now unread goes when the graph is functional
    return True


def _before_repeat(node: Node, attention: Node) -> Node | None:
    """`node` is `heads[:, :, None].expand(...).reshape(...)`, as `repeat_kv` has it."""
    chain = [node]
    while name_of(chain[-1]) in VIEWS and len(chain[-1].users) == 1:
        chain.append(chain[-1].all_input_nodes[0])
    chain = chain[name_of(node) == "contiguous" :]
    if len(chain) < 4 or [name_of(step) for step in chain[:2]] != ["reshape", "expand"]:
        return None
    expanded, added, heads = chain[1:4]
    if added.args[1:] not in ((NEW_AXIS,), (2,)) or example(heads).dim() != 4:
        return None
    batch, count, length, size = example(heads).shape
    repeats, step = example(expanded).shape[2], node
    while step is not attention and name_of(step) in VIEWS:
        step = step.next
    shapes = (*example(expanded).shape, *example(node).shape)
    wanted = (batch, count, repeats, length, size, batch, count * repeats, length, size)
    return heads if step is attention and same(shapes, wanted) else None


def _is_one_step(given: Arguments, key: Node) -> bool:
    """In decode there is one query a head, and the mask is the same for all heads."""
    mask, query, heads = given.get("attn_mask"), example(given["query"]), example(key).shape[1]
    is_shared = mask is None or same((1, 1, 1, *example(mask).shape)[-3:-1], (1, 1))
    is_plain = not given.get("is_causal") and not given.get("dropout_p")
    is_fixed = all(isinstance(size, int) for size in (heads, query.shape[1], query.shape[3]))
    is_repeated = same(query.shape[1:3], (example(given["key"]).shape[1], 1))
    return is_shared and is_plain and is_fixed and is_repeated


def _takes_shared_heads(key: torch.Tensor) -> bool:
    if not key.is_cuda:
        return True
    device = probe(key.device)
    is_recent = device is not None and device.capability >= MIN_CAPABILITY
    fits = key.element_size() == 2 and isinstance(size := key.shape[3], int)
    return is_recent and fits and size <= MAX_HEAD_SIZE and torch.backends.cuda.flash_sdp_enabled()


def _as_rows(node: Node, wanted: Arguments) -> bool:
    """The queries that share a head become its rows, so its keys are read once for all of them."""
    (_, heads, _, size), shared = example(node).shape, example(wanted["key"]).shape[1]

    def add(target: Any, **arguments: Any) -> Node:
        with node.graph.inserting_before(node):
            added = node.graph.call_function(target, (), arguments)
        added.meta["example_value"] = _run(target, arguments)
        return added

    rows = add(torch.reshape, input=wanted["query"], shape=(-1, shared, heads // shared, size))
    attended = add(scaled_dot_product_attention, **wanted | {"query": rows})
    node.replace_all_uses_with(add(torch.reshape, input=attended, shape=(-1, heads, 1, size)))
    node.graph.erase_node(node)
    return True


def _run(target: Any, arguments: Arguments) -> Any:
    fakes: Any = map_arg(arguments, example)
    with next(fake for fake in fakes.values() if isinstance(fake, torch.Tensor)).fake_mode:
        return target(**fakes)
