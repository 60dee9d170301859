"""Attention that keeps its mask goes to `ops.attention`, which analyses each mask once a graph."""

import operator
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tilewright._compiler.nodes import (
    CONVERT,
    VIEWS,
    Builder,
    arguments_of,
    aten,
    erase_with_inputs,
    example,
    is_call,
    recipes,
    same_strides,
    value,
)
from tilewright._compiler.problems import outlook_of, task_for
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import probe
from tilewright._torch.symbolic import hint
from tilewright._tuner.policy import Outlook
from tilewright._tuner.task import Task
from tilewright.ops._attention.call import PassCall
from tilewright.ops._attention.functions import FORWARD, GRADIENTS, SPANS, is_for_kernels, scale_for
from tilewright.ops._attention.problem import NEARLY
from tilewright.ops._attention.vendor import strides_like

OURS: Any = torch.ops.tilewright
OLDEST_CAPABILITY = 80  # from which cuDNN can race our kernels
# Each layer may take these steps for itself, from the mask that all share.
SAME_MASK = (*VIEWS, aten.slice.Tensor, aten.alias.default, aten.clone.default, CONVERT)

Arguments = dict[str, Any]  # of `scaled_dot_product_attention`, by name


def why_pytorchs(node: Node, given: Arguments) -> str:
    """Say why a masked call in Dynamo's graph stays PyTorch's, or give "" if it need not."""
    config, result = settings.current(), example(node)
    device, mask = probe(result.device), example(given["attn_mask"])
    if given.get("dropout_p"):
        return "it has dropout"
    if mask.requires_grad and result.requires_grad:
        return "the mask needs a gradient"
    if mask.is_floating_point() and mask.dim() > 2 and hint(mask.shape[-3]) > 1:
        return "it adds a bias for each head, so every score must read it"
    if "triton" not in config.backends or config.batch_invariant:
        return "the settings rule our kernels out"
    if device is None or device.capability < OLDEST_CAPABILITY:
        return "our kernels would have no rival on this card"
    q, k, v = (_as_cast(example(given[name]), result) for name in ("query", "key", "value"))
    if given.get("is_causal") or not is_for_kernels(given.get("scale"), q, k, v, mask):
        return "our kernels take 16-bit heads of up to 256, and a positive scale"
    arguments = {"q": q, "k": k, "v": v, "attn_mask": mask, "is_causal": False, "scale": None}
    try:
        task, varying = task_for("attention", arguments, device)
    except ArgumentError as error:
        return f"our op refuses it ({error})"
    tasks = (type(task)(replace(task.problem, nearly=way), device) for way in ("", *NEARLY))
    is_served = any(outlook_of(each, varying) is not Outlook.NOTHING for each in tasks)
    return "" if is_served else "no result is stored for it"


def send_to_our_op(node: Node, given: Arguments) -> None:
    """Put our op in the place of a call in Dynamo's graph. Its readers keep their layout."""
    graph, wanted = node.graph, example(node)
    tensors = tuple(given[name] for name in ("query", "key", "value", "attn_mask"))
    with wanted.fake_mode:
        strides = strides_like(example(given["query"]), wanted.shape)
        made = wanted.new_empty_strided(wanted.shape, strides)
    with graph.inserting_before(node):
        result = graph.call_function(OURS.attention, tensors, {"scale": given.get("scale")})
        result.meta |= node.meta | {"example_value": made}
        if not same_strides(made, wanted):
            order = sorted(range(4), key=lambda axis: -hint(wanted.stride(axis)))
            result = graph.call_method(
                "contiguous", (graph.call_method("permute", (result, order)),)
            )
            result = graph.call_method("permute", (result, [*map(order.index, range(4))]))
            result.meta |= node.meta
    node.replace_all_uses_with(result)
    graph.erase_node(node)


def _as_cast(fake: Tensor, result: Tensor) -> Tensor:
    """Autocast may have changed an input's type on its way in."""
    with result.fake_mode:  # type: ignore[attr-defined]
        return fake.detach().to(result.dtype)


def share_spans(graph: Graph) -> Iterator[Task[Any]]:
    """Have the calls of a functional graph that read one mask read one set of its spans."""
    for node in _calls(graph, "attention"):
        _take_apart(node)

    recipe = recipes(*SAME_MASK, getattr(OURS, SPANS).default)
    first: dict[Hashable, Node] = {}
    places: dict[Node, int] = {}
    calls = _calls(graph, SPANS, FORWARD, GRADIENTS)
    for node in calls:
        given = arguments_of(node)
        for name in given.keys() & {"mask", "spans", "row_spans", "key_spans"}:
            if (own := given[name]) is not None:
                node.replace_input_with(own, first.setdefault(recipe(own), own))
        if "place" in given:
            node.update_kwarg("place", places.setdefault(arguments_of(node)["spans"], len(places)))
        # The op takes whichever strides the fusions leave, so Inductor need not restore the old.
        node.meta.pop("eager_input_vals", None)
    erase_with_inputs(calls)
    for op in (SPANS, FORWARD, GRADIENTS):
        for node in _calls(graph, op):
            if device := probe(value(node.args[0]).device):
                task, varying = task_for(op, arguments_of(node), device)
                yield task.bucket(varying)


def _calls(graph: Graph, *ops: str) -> list[Node]:
    operators = [getattr(OURS, op).default for op in ops]
    return [node for node in graph.nodes if is_call(node, *operators)]


def _take_apart(node: Node) -> None:
    """A call that needs no gradient is one node. Make it the spans, and then the forward pass."""
    given, build = arguments_of(node), Builder(node)
    q, k, v, mask = (given[name] for name in ("q", "k", "v", "attn_mask"))
    if not is_for_kernels(given["scale"], *map(value, (q, k, v, mask))):
        return
    leading = [1, 1, *[-1] * (value(mask).dim() - 2)][-2:]
    mask = build(aten.expand.default, mask, [*leading, build.size(q, 2), build.size(k, 2)])
    spans = build(getattr(OURS, SPANS).default, mask)
    scale = scale_for(value(q), given["scale"])
    varying = PassCall.varying_axes((value(q), value(k)))
    options = {"scale": scale, "trains": False, "varying": varying}
    results = build(getattr(OURS, FORWARD).default, q, k, v, mask, spans, **options)
    node.replace_all_uses_with(build(operator.getitem, results, 0))
    node.graph.erase_node(node)
