"""Adds to the Python module that Inductor generates for a graph, which it calls the wrapper.

A wrapper of our backend hands its globals to `_compiler.linking.link` once its kernels are there.
It then calls each of our ops through a site, and not through PyTorch's dispatcher. Inductor caches
the wrapper's text, so a graph from its cache does both as well.
"""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen import wrapper
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from tilewright._core.patches import WRAPPER_CODE
from tilewright._torch.machinery import parameters_of
from tilewright._torch.tensors import tree_leaves

GRAPHS_SITES = "tilewright_graph"  # a global of the wrapper
SITES = "tilewright_sites"  # a local of each of its functions: those for the settings in force
NOTES = "tilewright_notes"  # in the meta of a graph's output: a list of plain values for `link`
CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


@cache
def link_wrappers(applies: Callable[[], bool]) -> None:
    """Wrap Inductor's generator. It is left as it is unless the graph in hand `applies`."""
    with WRAPPER_CODE.guard():
        kind: Any = wrapper.PythonWrapperCodegen
        stock_wait, stock_call = kind.write_async_compile_wait, kind.generate_fallback_kernel

        def write_async_compile_wait(self: Any) -> None:
            stock_wait(self)
            with WRAPPER_CODE.guard():
                if applies() and not (config.cpp_wrapper or config.fx_wrapper):
                    self.prefix.writelines(_preamble(V.graph.module))
                    self.has_tilewright_sites = True

        def generate_fallback_kernel(self: Any, node: Any) -> None:
            with WRAPPER_CODE.guard():
                if _has_sites(self):
                    _call_through_site(self, node)
            stock_call(self, node)

        kind.write_async_compile_wait = write_async_compile_wait
        kind.generate_fallback_kernel = generate_fallback_kernel


def _preamble(module: torch.nn.Module) -> list[str]:
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    notes = [note for graph in graphs for note in graph.output_node().meta.get(NOTES, ())]
    return [
        "from tilewright._compiler.linking import link as tilewright_link",
        f"{GRAPHS_SITES} = tilewright_link(globals(), {notes!a})",
    ]


def _has_sites(generator: Any) -> bool:
    """A partition or a subgraph has a generator of its own, which writes into its parent's file."""
    while hasattr(generator, "parent_wrapper"):
        generator = generator.parent_wrapper
    return hasattr(generator, "has_tilewright_sites")


def _call_through_site(generator: Any, node: Any) -> None:
    """Name a site in the place of the operator, with the tensors whose layouts can change."""
    namespace, _, op = str(node.op_overload).removesuffix(".default").partition(".")
    if namespace != "tilewright":
        return
    args, kwargs = node.unflatten_args(node.inputs, node.constant_args)
    names = [parameter.name for parameter in parameters_of(node.op_overload)]
    given = dict(zip(names, args, strict=False)) | node.kwargs | kwargs
    tensors = {name: value for name, value in given.items() if _is_among(value, node.inputs)}
    others = tree_leaves([value for name, value in given.items() if name not in tensors])
    if all(isinstance(value, CONSTANTS) for value in others):
        # A subgraph may be written into a branch of its parent's function.
        if getattr(generator, "tilewright_graph", None) is not V.graph:
            generator.tilewright_graph = V.graph
            generator.writeline(f"{SITES} = {GRAPHS_SITES}.now()")
        symbolic = [name for name, tensor in tensors.items() if _is_symbolic(tensor)]
        node.python_kernel_name = f"{SITES}[{' '.join([node.get_name(), op, *symbolic])!r}]"


def _is_among(value: Any, inputs: Collection[Any]) -> bool:
    return any(value is tensor for tensor in inputs)


def _is_symbolic(tensor: Any) -> bool:
    return not all(map(ir._is_static, (*tensor.get_size(), *tensor.get_stride())))
