"""The backend is Inductor, with two passes that send the products to our ops."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from tilewright import ops
from tilewright._compiler.attention import simplify_attention
from tilewright._compiler.converted import unconvert
from tilewright._compiler.nodes import example, is_call
from tilewright._compiler.rewrite import rewrite, rewrite_weight_only
from tilewright._compiler.undo import undone_on_error
from tilewright._compiler.user_kernels import hand_over_winners
from tilewright._core import ledger, settings
from tilewright._core.model.calibration import constants_for
from tilewright._gpu.pool import POOL
from tilewright._gpu.probe import interpreting, probe
from tilewright._torch.backward import carrying
from tilewright._torch.inductor import Pass, compile_with_passes, options_of_mode
from tilewright._torch.machinery import no_autocast
from tilewright._torch.switches import (
    are_convolutions_deterministic,
    convolutions_use_tf32,
    is_deterministic,
    products_use_tf32,
)
from tilewright._torch.symbolic import same
from tilewright._tuner import policy

# Ours follow Inductor's own patterns, so that attention and the like have been fused. But one of
# those patterns would take a product with int8 weights, which is therefore claimed ahead of them.
PASSES = {"post_grad_custom_pre_pass": rewrite_weight_only, "post_grad_custom_post_pass": rewrite}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    passes: Mapping[str, Pass] = PASSES,
) -> Any:
    """`mode` and `options` are Inductor's, as `torch.compile` takes them."""
    is_on_gpu = any(getattr(value, "is_cuda", False) for value in example_inputs)
    if is_on_gpu and not interpreting():
        POOL.start()
    for name in dir(ops):  # defines the operators, which a graph from Inductor's cache needs
        getattr(ops, name)
    uses_our_kernels = is_on_gpu and "triton" in settings.current().backends
    patches = _our_options(module, example_inputs) if uses_our_kernels else {}
    patches |= options_of_mode(mode or "default")
    patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    # A backward graph is compiled later, in autograd's thread.
    passes = {hook: partial(_run, ours, settings.overrides()) for hook, ours in passes.items()}
    identity = (_source_digest(), _circumstances(example_inputs), _pinned_results())
    ledger.note(ledger.REWRITTEN, "graphs, compiled by the backend")
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    for prepare in (unconvert, hand_over_winners, simplify_attention):
        with undone_on_error(prepare.__name__, *(part.graph for part in parts)):
            prepare(module)
    for part in parts:
        part.recompile()
    return _with_settings(compile_with_passes(module, example_inputs, patches, passes, identity))


def _with_settings(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Have a call's settings reach its backward pass, with those that the policy gives a graph."""
    added, has_backward = policy.settings_of_graphs(), torch.is_grad_enabled()

    def run(*args: Any) -> Any:
        with settings.overriding(**added) if added else nullcontext():
            if has_backward and (asked := settings.overrides()):
                return carrying(asked, compiled, *args)
            return compiled(*args)

    return wraps(compiled)(run) if added or has_backward else compiled


def _our_options(module: GraphModule, inputs: Sequence[Any]) -> dict[str, Any]:
    # Our ops copy an unaligned operand only where that wins, and write an unaligned result as is.
    options = {"shape_padding": False}
    nodes, functional = module.graph.nodes, torch.nn.functional
    # Folding a batch norm into its weights would else take two tiny launches, and so would a
    # decoding step's rotary embedding and cache.
    has_norms = any(is_call(node, functional.batch_norm) for node in nodes)
    attended = (example(n) for n in nodes if is_call(n, functional.scaled_dot_product_attention))
    decodes = any(result is not None and same(result.shape[-2:-1], [1]) for result in attended)
    # Inductor has had crashes in combining kernels of symbolic size, so those keep its default.
    is_static = not any(isinstance(value, torch.SymInt) for value in inputs)
    if (has_norms or decodes) and is_static and not torch.is_grad_enabled():
        options |= {"combo_kernels": True, "combo_kernels_pointwise_only": True}
    return options


def _run(ours: Pass, overrides: dict[str, Any], graph: Graph) -> None:
    """A backward pass may be called under autocast, which must not reach the rewrite."""
    with (
        settings.overriding(**overrides),
        no_autocast(),
        policy.repeatable_model(is_deterministic()),
    ):
        ours(graph)


def _circumstances(inputs: Sequence[Any]) -> str:
    """Describe all that decides a rewrite beside the graph, our code and the stored results."""
    config = replace(settings.current(), store=Path(), bundle=())
    places = {value.device for value in inputs if isinstance(value, torch.Tensor)}
    cards = [card for place in sorted(places, key=str) if (card := probe(place))]
    switches = (are_convolutions_deterministic(), products_use_tf32(), convolutions_use_tf32())
    with policy.repeatable_model(is_deterministic()):
        models = [(card, constants_for(card)) for card in cards]
    return repr((config, models, switches, is_deterministic(), interpreting()))


def _pinned_results() -> tuple[str, ...] | None:
    """List the stored results, if what is folded depends on them."""
    if not policy.keeps_to_store():
        return None
    stored = sorted(repr((e.key, [*e.winners])) for e in policy.open_store().entries())
    return tuple(stored)


@cache
def _source_digest() -> str:
    """All the package counts: folding depends on the model, and a cached graph on schemas."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
