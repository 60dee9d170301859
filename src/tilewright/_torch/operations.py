"""Lets a watcher stand between this thread and the PyTorch operators that it calls."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tilewright._core.imports import after_import
from tilewright._core.patches import COMPILED_GRAPHS
from tilewright._torch.tensors import tree_leaves

# Their insides launch no Triton function of anyone else's.
OPAQUE = ("aten", "prims", "tilewright", "higher_order")
# The batch norms write these in training, though their schemas do not say so.
STATISTICS = ("running_mean", "running_var")
INDUCTORS_GRAPHS = "torch._inductor.output_code"
COMPILED_GRAPH = "a compiled graph"


@dataclass(frozen=True)
class Operation:
    """An operator, or a graph that Inductor has compiled, that is about to run."""

    name: str
    tensors: list[Tensor]
    written: list[Tensor]
    is_view: bool = False
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def device_types(self) -> set[str]:
        types = {tensor.device.type for tensor in self.tensors}
        if self.keywords.get("device"):
            types.add(torch.device(self.keywords["device"]).type)
        return types

    @property
    def leaves_blank(self) -> bool:
        """Whether it allocates memory and writes nothing there."""
        return self.name.startswith(("aten::empty", "aten::new_empty"))

    @property
    def computes(self) -> bool:
        return not (self.leaves_blank or self.is_view)

    @property
    def reads_a_number(self) -> bool:
        """Whether it hands a tensor's value to Python, as `item` does."""
        return self.name == "aten::_local_scalar_dense"

    def allocated(self, result: Any) -> list[Tensor]:
        """List the tensors of its result that have new memory."""
        if self.name == "aten::lift_fresh":
            # `torch.tensor` has just made the memory. That of `from_numpy` is the array's own.
            return [t for t in plain_tensors(result) if t.untyped_storage().resizable()]
        given = {tensor.untyped_storage().data_ptr() for tensor in self.tensors}
        return [t for t in plain_tensors(result) if t.untyped_storage().data_ptr() not in given]


# It gets the operation and a call that does it, and returns what that returns.
Watcher = Callable[[Operation, Callable[[], Any]], Any]

_graph_watcher: ContextVar[Watcher | None] = ContextVar("graph_watcher", default=None)


@contextmanager
def watching_operations(watcher: Watcher, enters: bool = False) -> Iterator[None]:
    """Show the block's operations to a watcher: those in custom operators too, if it `enters`."""
    watch_graphs()
    token = _graph_watcher.set(watcher)
    try:
        with _Watch(watcher, enters):
            yield
    finally:
        _graph_watcher.reset(token)


def watch_graphs() -> bool:
    """Have compiled graphs report to the watcher from now on, and say whether they do."""
    _wrap_graphs_once_imported()
    return COMPILED_GRAPHS.fault is None


def plain_tensors(value: Any) -> list[Tensor]:
    """List the tensors in a value that have ordinary strided memory, and elements."""
    return [
        leaf
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor)
        and type(leaf).__torch_dispatch__ is Tensor.__torch_dispatch__
        and leaf.layout == torch.strided
        and not (leaf.is_meta or leaf.is_nested)
        and leaf.numel()
    ]


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher, enters: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher, self._enters = watcher, enters

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else Dynamo is imported, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else compiled code would run eagerly

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors, written = plain_tensors((args, kwargs)), _written(func, args, kwargs)
        is_view = getattr(func, "is_view", False)
        operation = Operation(str(func.name()), tensors, written, is_view, kwargs)
        if self._enters and func.namespace not in OPAQUE and tensors and not types:
            key = "CUDA" if "cuda" in operation.device_types else "CPU"
            keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            return self._watcher(operation, partial(self._enter, func, keys, args, kwargs))
        return self._watcher(operation, partial(func, *args, **kwargs))

    def _enter(self, func: Any, keys: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return func.redispatch(keys, *args, **kwargs)


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = operator._schema.arguments if hasattr(operator, "_schema") else ()
    values = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    names = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    if values.get("training", True) and "backward" not in operator.name():
        names += STATISTICS
    return plain_tensors([values.get(name) for name in names])


@cache
def _wrap_graphs_once_imported() -> None:
    after_import(INDUCTORS_GRAPHS, _wrap_graphs)


def _wrap_graphs() -> None:
    """Make each compiled graph one operation, as no dispatch mode sees its kernels."""
    with COMPILED_GRAPHS.guard():
        kind = sys.modules[INDUCTORS_GRAPHS].CompiledFxGraph
        stock = kind.__call__
        if "mutated_input_idxs" not in kind.__dataclass_fields__:
            raise AttributeError("a graph has no `mutated_input_idxs`")

        def call(graph: Any, inputs: Any) -> Any:
            watcher = _graph_watcher.get()
            if watcher is None:
                return stock(graph, inputs)
            written = plain_tensors([inputs[index] for index in graph.mutated_input_idxs])
            operation = Operation(COMPILED_GRAPH, plain_tensors(list(inputs)), written)
            with _disable_current_modes():
                return watcher(operation, partial(stock, graph, inputs))

        kind.__call__ = call
