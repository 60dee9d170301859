"""A trace sees each of our functions as a PyTorch operator, `torch.ops.tilewright.*`.

An operator has its function's arguments, and then two that a trace fills in. `varying` names the
axes whose sizes are symbolic, and `traced_dtype` is the inputs' type, which autocast then keeps.
An eager call comes this way only if a mode is watching, as the dispatcher would double its cost.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright._core import settings
from tilewright._torch import flop_counter
from tilewright._torch.backward import carried
from tilewright._torch.machinery import (
    TRACED_TENSORS,
    any_requires_grad,
    below_autograd,
    is_intercepted,
    is_transformed,
    needs_pytorchs_rules,
    parameters_of,
)
from tilewright.ops._framework import autocast

TRACEABLE = (Tensor, torch.nn.Parameter, *TRACED_TENSORS, type(None))
AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")

Arguments = dict[str, Any]

_library = torch.library.Library("tilewright", "DEF")


def define_operator(
    schema: str,
    function: Callable[..., Any],
    shape: Callable[[Arguments], Any],
    flops: Callable[[Arguments], int] | None = None,
    differentiable: Callable[[Arguments], Any] | None = None,
    casts: Sequence[str] = (),
    takes_any_strides: bool = True,
    may_come_strided: bool = False,
) -> None:
    """`shape` gives an empty result, from the arguments by name.

    `differentiable` computes the result in steps that autograd knows. `casts` names the arguments
    that have the inputs' type under autocast. If the function's result `may_come_strided`, the
    operator's is made contiguous, as `shape` has promised.
    """
    if casts:
        schema = schema.replace(") ->", ", str traced_dtype='') ->")
    layout = torch.Tag.flexible_layout if takes_any_strides else torch.Tag.needs_exact_strides
    name = _library.define(schema, tags=(layout, torch.Tag.pt2_compliant_tag))
    operator = getattr(torch.ops.tilewright, name).default
    defaults = {argument.name: argument.default_value for argument in parameters_of(operator)}
    defaults.pop("varying", None), defaults.pop("traced_dtype", None)

    def named(*args: Any, varying: str = "", traced_dtype: str = "", **kwargs: Any) -> Arguments:
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs

    def run(*args: Any, varying: str = "", traced_dtype: str = "", **kwargs: Any) -> Any:
        if (asked := carried()) or varying:
            with settings.overriding(**(asked or {}) | {"varying": varying}):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        return result.contiguous() if may_come_strided else result

    def differentiate(*args: Any, **kwargs: Any) -> Any:
        is_alone = not is_intercepted(args[0])
        if differentiable and not is_alone and needs_pytorchs_rules((*args, *kwargs.values())):
            return run(*args, **kwargs)
        if torch.is_grad_enabled():
            if differentiable and any_requires_grad(*args, **kwargs):
                return differentiable(named(*args, **kwargs))
            with torch.no_grad():
                return differentiate(*args, **kwargs)
        if is_alone and type(args[0]) is Tensor and not args[0].is_meta:
            return run(*args, **kwargs)  # a second pass through the dispatcher takes 8 us
        if casts:  # for whatever traces the call below
            kwargs["traced_dtype"] = dtype_name(args[0])
        with below_autograd():
            return operator(*args, **kwargs)

    def cast(*args: Any, **kwargs: Any) -> Any:
        traced_dtype = kwargs.get("traced_dtype")
        if not traced_dtype or getattr(torch, traced_dtype).itemsize == 1:  # which is never cast
            return run(*args, **kwargs)
        # The graph's buffers have that type, though PyTorch's ops before this one may be autocast.
        arguments, dtype = named(*args, **kwargs), getattr(torch, traced_dtype)
        arguments |= {
            name: autocast.cast(arguments[name], dtype) for name in defaults.keys() & casts
        }
        traced = {"varying": kwargs.get("varying", ""), "traced_dtype": traced_dtype}
        return autocast.switched_off(args[0], operator, **arguments, **traced)

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, differentiate, "Autograd")
    for key in AUTOCAST_KEYS if casts else ():
        _library.impl(name, cast, key)
    torch.library.register_fake(operator, lambda *a, **k: shape(named(*a, **k)), lib=_library)
    if flops:
        packet = operator.overloadpacket
        flop_counter.register(packet, lambda *a, out_val, **k: flops(named(*a, **k)))


def dtype_name(tensor: Tensor) -> str:
    """`traced_dtype` is a string, as the dispatcher takes 2 us longer over a dtype."""
    return str(tensor.dtype).removeprefix("torch.")


def operator_for(op: str) -> Any:
    """A mode or a tracer is about to see the call."""
    if not is_dynamo_compiling():
        flop_counter.update_active_counters()
    return getattr(torch.ops.tilewright, op)


def are_traceable(*tensors: Any) -> bool:
    """A subclass, or a transform such as vmap, has rules for PyTorch's operators but not ours."""
    return not is_transformed() and all(type(tensor) in TRACEABLE for tensor in tensors)
