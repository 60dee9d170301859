"""Decides which quantised layers are dequantised once, at loading, and then run as plain ones."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType

from torch import nn

from tilewright._core.device import Device
from tilewright._models.schemes import Scheme

# These subclasses only spell `nn.Linear`'s product another way.
PLAIN_SUBCLASSES = ("FalconLinear",)
INITIALISERS = ("__init__", "_init_weights", "reset_parameters")


def is_widened(model: nn.Module, path: str, scheme: Scheme, card: Device) -> bool:
    """Whether our layer cannot stand in for the module at `path`, or has no kernel on the card."""
    if scheme.is_float and not card.has_fp8:
        return True
    module = model.get_submodule(path)
    if not isinstance(module, nn.Linear):
        return False
    kind = type(module)
    if kind.forward is not nn.Linear.forward and kind.__name__ not in PLAIN_SUBCLASSES:
        return True
    *parents, name = path.split(".")
    owners = (model.get_submodule(".".join(parents[:end])) for end in range(len(parents) + 1))
    kinds: list[type] = [type(owner) for owner in owners]
    return any(name in _layers_whose_weight_is_read(kind) for kind in kinds)


@cache
def _layers_whose_weight_is_read(kind: type) -> frozenset[str]:
    """Find each NAME for which a method of the class has `.NAME.weight`, as T5's and Mamba's do."""
    found = set()
    for code in _code_of_methods(kind):
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for first, second in pairwise(steps):
            if first.opname == "LOAD_ATTR" and second.argval == "weight":
                found.add(first.argval)
    return frozenset(found)


def _code_of_methods(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        if base.__module__.startswith(("torch.", "transformers.modeling_utils", "builtins")):
            continue
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else member
            if inspect.isfunction(member) and name not in INITIALISERS:
                yield from _with_inner_code(inspect.unwrap(member).__code__)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _with_inner_code(inner)
