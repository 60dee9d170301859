"""This finds the layer that a call came from, with no hook, which a trace would have to follow."""

from collections.abc import Iterable
from itertools import chain
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

WRAPPER = "_orig_mod."  # what torch.compile puts before a module's names
PLAIN = (Tensor, nn.Parameter)


class _Names:
    def __init__(self, model: nn.Module) -> None:
        self.of_module: dict[int, str] = {}
        self.of_weight: dict[int, str] = {}
        for path, module in model.named_modules():
            self.of_module[id(module)] = name = f"{path}.".replace(WRAPPER, "")[:-1]
            own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
            # The last holder of a tied weight is the head, and the first an embedding.
            self.of_weight |= {t.data_ptr(): name for t in own if _is_matrix(t)}


_known: WeakKeyDictionary[nn.Module, _Names] = WeakKeyDictionary()


def names_of_caller(values: Iterable[Any]) -> list[str]:
    """The weights tell, even in a compiled graph or a backward pass; else the stack does."""
    modules = _running_modules()
    if modules and modules[-1] not in _known:
        _known[modules[-1]] = _Names(modules[-1])
    addresses = [value.data_ptr() for value in values if _is_matrix(value)]
    for names in [_known[modules[-1]]] if modules else list(_known.values()):
        if found := [names.of_weight[a] for a in addresses if names.of_weight.get(a)]:
            return found
    name = _known[modules[-1]].of_module.get(id(modules[0])) if modules else None
    return [name] if name else []


def _running_modules() -> list[nn.Module]:
    """The innermost comes first."""
    frames, calling = (frame for frame, _ in walk_stack(None)), nn.Module._call_impl.__code__
    return [frame.f_locals["self"] for frame in frames if frame.f_code is calling]


def _is_matrix(value: Any) -> bool:
    return type(value) in PLAIN and value.dim() > 1 and not value.is_sparse
