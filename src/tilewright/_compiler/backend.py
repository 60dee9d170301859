"""`torch.compile(model, backend="tilewright")`: Inductor, with the products sent to our ops."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import custom_graph_pass
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from tilewright import ops
from tilewright._compiler.nodes import is_call
from tilewright._compiler.rewrite import rewrite, rewrite_weight_only
from tilewright._compiler.user_kernels import hand_over_winners
from tilewright._core import settings
from tilewright._gpu.pool import POOL
from tilewright._gpu.probe import interpreting
from tilewright._torch.switches import is_deterministic

# Ours follow Inductor's own patterns, so that attention and the like have been fused. But one of
# those patterns would take a product with int8 weights, which is therefore claimed ahead of them.
PASSES = {"post_grad_custom_pre_pass": rewrite_weight_only, "post_grad_custom_post_pass": rewrite}


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, as `torch.compile` takes them."""
    is_on_gpu = any(getattr(value, "is_cuda", False) for value in example_inputs)
    if is_on_gpu and not interpreting():
        POOL.start()
    for name in ops.__all__:  # defines the operators, which a graph from Inductor's cache needs
        getattr(ops, name)
    uses_our_kernels = is_on_gpu and "triton" in settings.current().backends
    patches = _our_options(module, example_inputs) if uses_our_kernels else {}
    patches |= torch._inductor.list_mode_options(mode or "default")
    patches |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    for hook, ours in PASSES.items():
        patches[hook] = _with_ours(patches.get(hook, getattr(inductor_config, hook)), ours)
    hand_over_winners(module)
    return compile_fx(module, example_inputs, config_patches=patches)  # type: ignore[return-value]


def _our_options(module: GraphModule, inputs: Sequence[Any]) -> dict[str, Any]:
    # Our ops copy an unaligned operand only where that wins, and write an unaligned result as is.
    options = {"shape_padding": False}
    has_norms = any(is_call(node, torch.nn.functional.batch_norm) for node in module.graph.nodes)
    is_static = not any(isinstance(value, torch.SymInt) for value in inputs)
    if has_norms and is_static and not torch.is_grad_enabled():
        # Folding each into its weights would else take two tiny launches. Inductor has had
        # crashes in combining kernels of symbolic size, so those keep its default.
        options |= {"combo_kernels": True, "combo_kernels_pointwise_only": True}
    return options


def _with_ours(users_passes: Any, ours: Callable[[Graph], None]) -> Any:
    """A newer Inductor takes a list, and knows best how to call and to hash each of the user's."""
    if as_list := getattr(custom_graph_pass, "get_custom_graph_passes", None):
        return [*as_list(users_passes), _Rewrite(None, ours)]
    return _Rewrite(users_passes, ours)


class _Rewrite(CustomGraphPass):
    def __init__(self, users_pass: Any, ours: Callable[[Graph], None]) -> None:
        # A backward graph is compiled later, in autograd's thread.
        self._users_pass, self._ours, self._settings = users_pass, ours, settings.overrides()
        self._backends = settings.current().backends

    def __call__(self, graph: Graph) -> None:
        if self._users_pass:
            self._users_pass(graph)
        with (
            settings.overriding(**self._settings),
            settings.repeatable(is_deterministic()),
            torch._C._DisableAutocast(),  # a backward pass may be called under one
        ):
            self._ours(graph)

    def uuid(self) -> Any:
        """For the key of Inductor's cache. With None, it caches nothing."""
        theirs = getattr(self._users_pass, "uuid", lambda: None)() if self._users_pass else ""
        ours = (_source_digest(), self._backends, interpreting())
        return None if theirs is None else (*ours, theirs)


@cache
def _source_digest() -> str:
    """Of all the package: what is folded depends on the model, and a cached graph on schemas."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
