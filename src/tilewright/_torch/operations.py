"""A watcher can stand between this thread and the PyTorch operators that it calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright._torch.tensors import tree_leaves

# Their insides launch no Triton function of anyone else's.
OPAQUE = ("aten", "prims", "tilewright", "higher_order")


def plain_tensors(value: Any) -> list[Tensor]:
    """These are the tensors in the value that have memory of their own kind, and elements."""
    return [
        leaf
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor)
        and type(leaf).__torch_dispatch__ is Tensor.__torch_dispatch__
        and leaf.layout == torch.strided
        and not (leaf.is_meta or leaf.is_nested)
        and leaf.numel()
    ]


@dataclass
class Operation:
    """An operation is an operator with its arguments."""

    _operator: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return plain_tensors((self._args, self._kwargs))

    @property
    def device_types(self) -> set[str]:
        made_on = [torch.device(device).type] if (device := self._kwargs.get("device")) else []
        return {*made_on, *(tensor.device.type for tensor in self.tensors)}

    @property
    def written(self) -> list[Tensor]:
        parameters = self._operator._schema.arguments if hasattr(self._operator, "_schema") else ()
        values = dict(zip((p.name for p in parameters), self._args, strict=False)) | self._kwargs
        is_written = (p for p in parameters if p.alias_info and p.alias_info.is_write)
        return plain_tensors([values.get(parameter.name) for parameter in is_written])

    @property
    def leaves_blank(self) -> bool:
        """It allocates memory and writes nothing there."""
        return self._name.startswith(("aten::empty", "aten::new_empty"))

    @property
    def adopts(self) -> bool:
        """Its argument has just been made out of Python data, as by `torch.tensor`."""
        return self._name == "aten::lift_fresh"

    @property
    def computes(self) -> bool:
        return not (self.leaves_blank or getattr(self._operator, "is_view", False))

    @property
    def _name(self) -> str:
        return str(self._operator.name())


Watcher = Callable[[Operation, Callable[[], Any]], Any]


def watching_operations(watcher: Watcher, enters: bool = False) -> AbstractContextManager[Any]:
    """The watcher gets a call that does the operation. If it `enters` custom operators, it is
    shown the operations inside them too.
    """
    return _Watch(watcher, enters)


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
        operation = Operation(func, args, kwargs := kwargs or {})
        if self._enters and func.namespace not in OPAQUE and operation.tensors and not types:
            key = "CUDA" if "cuda" in operation.device_types else "CPU"
            keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
            return self._watcher(operation, partial(self._enter, func, keys, args, kwargs))
        return self._watcher(operation, partial(func, *args, **kwargs))

    def _enter(self, func: Any, keys: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return func.redispatch(keys, *args, **kwargs)
