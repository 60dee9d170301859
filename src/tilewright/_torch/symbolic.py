"""A trace's sizes may be symbols, which only `torch.fx.experimental` can reason about."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

# For a size that depends on the data: large enough to fill a GPU, as most such sizes are.
UNKNOWN_SIZE = 1024
_is_torchscript_tracing: Any = vars(torch.jit)["is_tracing"]  # whose sizes are tensors


def _symbols() -> Any:
    from torch.fx.experimental import symbolic_shapes  # imports SymPy, which eager calls skip

    return symbolic_shapes


def is_fake(value: Any) -> bool:
    """Whether it is a trace's plain tensor: no subclass, and no wrapper of a transform."""
    return type(value) is FakeTensor


def same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """The sizes must be equal for all values of the symbols. No guard is added."""
    if len(ours) != len(theirs):
        return False
    return bool(_symbols().statically_known_true(_symbols().sym_eq(tuple(ours), tuple(theirs))))


def hint(size: Any) -> int:
    """The hint is what a size is in the call that is being compiled."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    known, expression = size.node.shape_env.backed_var_to_val, size.node.expr
    return int(expression.subs({s: known.get(s, UNKNOWN_SIZE) for s in expression.free_symbols}))


def varying(axes: str, sizes: Iterable[Any]) -> str:
    """The result has those of `axes` whose sizes are symbolic, matched from the last."""
    if _is_torchscript_tracing():
        return ""
    pairs = zip(axes[::-1], list(sizes)[::-1], strict=False)
    return "".join([a for a, size in pairs if a != "." and not _symbols().has_static_value(size)])


def specialised(option: Any) -> Any:
    """This ties the trace to a number, or to a tuple of them, that Dynamo took for a symbol."""
    if isinstance(option, tuple):
        return tuple(map(specialised, option))
    return _symbols().guard_scalar(option) if isinstance(option, int | float) else option


@contextmanager
def without_guards(values: Iterable[Any]) -> Iterator[None]:
    """Checks must not tie a trace to its sizes, and need not: every call repeats them."""
    modes = (value.fake_mode for value in values if isinstance(value, FakeTensor))
    environment = next((mode.shape_env for mode in modes), None)
    with (
        suppress(_symbols().GuardOnDataDependentSymNode),
        environment.suppress_guards() if environment else nullcontext(),
    ):
        yield


def let_vary(tensor: torch.Tensor, axis: int) -> None:
    """Have Dynamo give an axis a symbolic size, unless the traced code depends on its value."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
