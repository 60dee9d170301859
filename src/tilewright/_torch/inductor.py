"""Inductor has no public way to take a graph, to run a pass in it, or to be handed a config."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap, wrap
from torch._inductor import config, custom_graph_pass, inductor_prims
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright._core.patches import EXACT_PATTERNS, WRAPPER_CODE
from tilewright._torch import messages, patterns, wrapper_code
from tilewright._torch.machinery import unobserved

# Dynamo shows a user's kernel as a call of this, with the kernel itself in a table beside it.
KERNEL_LAUNCH: Any = triton_kernel_wrap.triton_kernel_wrapper_mutation
KERNEL_TABLE: Any = triton_kernel_wrap.kernel_side_table
# It shows a checkpointed region as a call of this, with a graph of its own and that graph's inputs.
CHECKPOINT: Any = wrap.tag_activation_checkpoint
PREPARE_SOFTMAX: Any = inductor_prims.prepare_softmax_online  # a row's maximum and its sum, at once
MATERIALISE: Any = inductor_prims.force_stride_order  # its input is stored, not inlined
options_of_mode = torch._inductor.list_mode_options

Pass = Callable[[Graph], None]


def compile_with_passes(
    module: GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    passes: Mapping[str, Pass],
    identity: Hashable,
) -> Any:
    """Each pass runs after the user's own in that hook. Inductor's cache is keyed by `identity`."""
    install_patches()
    identity = identity, WRAPPER_CODE.fault is None
    if EXACT_PATTERNS.fault:
        options = options | {"pattern_matcher": False}
    for hook, ours in passes.items():
        theirs = options.get(hook, getattr(config, hook))
        # A newer Inductor takes a list, and knows best how to call and hash each of the user's.
        as_list = getattr(custom_graph_pass, "get_custom_graph_passes", None)
        joined = _Pass(None if as_list else theirs, ours, identity)
        options = options | {hook: [*as_list(theirs), joined] if as_list else joined}
    return compile_fx(module, inputs, config_patches=options)


def install_patches() -> None:
    """Wrap the parts of Inductor that treat our graphs differently. Others see no change."""
    patterns.make_exact(_is_compiling_for_us)
    wrapper_code.link_wrappers(_is_compiling_for_us)
    messages.shorten(_is_compiling_for_us)


def decomposed(function: Callable[..., Any], count: int) -> Graph:
    """Trace a function of `count` vectors into the operators that Inductor's graphs have."""

    def traced(*vectors: torch.Tensor) -> Any:
        return function(*vectors)

    with unobserved(), torch.inference_mode(False), torch.no_grad():
        vectors = [torch.ones(2, dtype=torch.float32, device="cpu") for _ in range(count)]
        graph: Graph = make_fx(traced, select_decomp_table())(*vectors).graph
    return graph


def _is_compiling_for_us() -> bool:
    """Inductor has our options in force for a backward graph too, in whichever thread."""
    given = config.post_grad_custom_post_pass
    return any(isinstance(each, _Pass) for each in (given if isinstance(given, list) else [given]))


class _Pass(custom_graph_pass.CustomGraphPass):
    def __init__(self, theirs: Any, ours: Pass, identity: Hashable) -> None:
        self._theirs, self._ours, self._identity = theirs, ours, identity

    def __call__(self, graph: Graph) -> None:
        if self._theirs:
            self._theirs(graph)
        self._ours(graph)

    def uuid(self) -> Any:
        """If this is None, Inductor caches nothing."""
        theirs = getattr(self._theirs, "uuid", lambda: None)() if self._theirs else ""
        return None if theirs is None else (self._identity, theirs)


def saved_outputs(graph: Graph) -> list[int]:
    """List the outputs after the user's. The backward pass is told the strides that they get."""
    output: Any = graph.output_node()
    visible = output.meta.get("user_visible_output_idxs")
    if not visible:  # with `keep_output_stride` off, nothing tells the two kinds apart
        return []
    return list(range(max(visible) + 1, len(output.args[0])))
