"""Our functions as PyTorch operators, `torch.ops.tilewright.*`, which is how a trace records them.

An operator has its function's arguments, and then `varying`: the axes whose sizes are symbolic.
An eager call never comes this way, as the dispatcher would double its cost.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tilewright._core import settings
from tilewright._gpu.program import DTYPE_NAMES

# What a tracer other than Dynamo passes for a tensor.
STAND_INS = frozenset((FakeTensor, FunctionalTensor))
TRACEABLE = (Tensor, torch.nn.Parameter, *STAND_INS, type(None))
AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

Arguments = dict[str, Any]

_library = torch.library.Library("tilewright", "DEF")


def define(
    schema: str,
    function: Callable[..., Any],
    shape: Callable[[Arguments], Tensor | None],
    differentiable: Callable[[Arguments], Tensor] | None = None,
    casts: Iterable[str] = (),
    takes_any_strides: bool = True,
) -> None:
    """`shape` gives an empty result. `casts` names the arguments that autocast converts.

    `differentiable` computes the result in steps that autograd knows.
    """
    layout = torch.Tag.flexible_layout if takes_any_strides else torch.Tag.needs_exact_strides
    name = _library.define(schema, tags=(layout, torch.Tag.pt2_compliant_tag))
    operator = getattr(torch.ops.tilewright, name).default
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    defaults.pop("varying", None)

    def named(*args: Any, varying: str = "", **kwargs: Any) -> Arguments:
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs

    def run(*args: Any, varying: str = "", **kwargs: Any) -> Any:
        if not varying:
            return function(*args, **kwargs)
        with settings.overriding(varying=varying):
            return function(*args, **kwargs)

    def differentiate(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            if differentiable and torch._C._any_requires_grad(*args, **kwargs):
                return differentiable(named(*args, **kwargs))
            with torch.no_grad():
                return differentiate(*args, **kwargs)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args, **kwargs)

    def autocast(kind: str, *args: Any, varying: str = "", **kwargs: Any) -> Any:
        arguments = named(*args, **kwargs)
        arguments |= {name: cast(arguments[name], kind) for name in casts}
        with torch.autocast(kind, enabled=False):
            return operator(**arguments, varying=varying)

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    for kind, key in AUTOCAST_KEYS.items() if casts else ():
        _library.impl(name, partial(autocast, kind), key)
    torch.library.register_fake(operator, lambda *a, **k: shape(named(*a, **k)), lib=_library)


def cast(value: Any, kind: str) -> Any:
    """As autocast on that kind of device would."""
    is_eligible = isinstance(value, Tensor) and value.dtype in DTYPE_NAMES
    return value.to(torch.get_autocast_dtype(kind)) if is_eligible else value


def can_record(*tensors: Any) -> bool:
    """A subclass, or a transform such as vmap, has rules for PyTorch's operators but not ours."""
    is_transformed = torch._C._are_functorch_transforms_active()
    return not is_transformed and all(type(tensor) in TRACEABLE for tensor in tensors)


def varying_axes(axes: str, sizes: Iterable[Any]) -> str:
    """Those of `axes` whose sizes are symbolic. The sizes are matched from the last."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # imports SymPy

    pairs = zip(axes[::-1], list(sizes)[::-1], strict=False)
    return "".join([axis for axis, size in pairs if axis != "." and not has_static_value(size)])


def fixed(option: Any) -> Any:
    """Ties the trace to a number, or to a pair of them, that Dynamo has taken for a symbol."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(option, tuple):
        return tuple(map(fixed, option))
    return guard_scalar(option) if isinstance(option, int | float) else option


@contextmanager
def without_guards(values: Iterable[Any]) -> Iterator[None]:
    """For checks in a trace, which must not tie it to their sizes: every call repeats them."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    modes = (value.fake_mode for value in values if isinstance(value, FakeTensor))
    if (environment := next((mode.shape_env for mode in modes), None)) is None:
        yield
        return
    try:
        with environment.suppress_guards():
            yield
    except GuardOnDataDependentSymNode:
        return
