"""These find the modes, tracers and transforms around a call, and hide a search from them.

PyTorch's own ops meet these in its dispatcher. An eager call of ours skips that, so it must ask.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, overrides
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# What a tracer other than Dynamo passes for a tensor.
TRACED_TENSORS = frozenset((FakeTensor, FunctionalTensor))

# None of these questions has a public form, and `may_be_intercepted` is asked in every call.
is_transformed = torch._C._are_functorch_transforms_active
_get_tracing_state = torch._C._get_tracing_state
_set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]

without_modes = _disable_current_modes  # for real arithmetic while a graph is being compiled
is_any_autocast_on = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast  # on every device at once
# `torch.library.register_autograd` takes no keyword-only tensors, so operators use its parts.
any_requires_grad, below_autograd = torch._C._any_requires_grad, torch._C._AutoDispatchBelowAutograd
# The public `torch.compiler.disable` imports Dynamo, which takes seconds.
untraced: Callable[[Any], Any] = torch._disable_dynamo  # type: ignore[attr-defined]


def never_trace(function: Any) -> None:
    """Dynamo skips its frames and all that they call. A wrapper would slow every launch."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)


def parameters_of(operator: Any) -> list[torch.Argument]:
    """An operator has no public signature."""
    return list(operator._schema.arguments)


def may_be_intercepted(first: Any) -> object:
    """A warm call with this first argument goes straight to its kernel if the answer is false."""
    return (
        is_dynamo_compiling()
        or type(first) in TRACED_TENSORS
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
    )


def is_for_pytorch(value: Any) -> bool:
    """Whether a layer's input is one that only PyTorch's own layer takes, or can be traced with."""
    return value.is_nested is not False or _get_tracing_state() is not None  # fx's is a Proxy


def is_intercepted(first: Any) -> bool:
    """This adds what changes the dispatch keys, which the guards of a warm call check."""
    return bool(may_be_intercepted(first) or is_transformed() or _is_tracing())


def is_watched(first: Any) -> bool:
    """A tracer or a mode must be shown the call, which only an operator can do."""
    if is_dynamo_compiling() or type(first) in TRACED_TENSORS or _is_tracing():
        return True
    if _is_torch_function_mode_enabled() and not all(map(_sets_device, _function_modes())):
        return True
    is_muted = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return _len_torch_dispatch_stack() > 0 and not is_muted


def needs_pytorchs_rules(values: Iterable[Any]) -> bool:
    """Forward-mode AD and `torch.func` have rules for PyTorch's operators alone."""
    if is_transformed():
        return True
    return forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode, tracer, transform, autocast or autograd sees what runs inside.

    A default device stays in force, since the caller's hooks may count on it.
    """
    with ExitStack() as stack:
        modes = _function_modes()
        _set_function_modes(filter(_sets_device, modes))
        stack.callback(_set_function_modes, modes)
        if _is_tracing():
            stack.callback(_set_tracing_state, _get_tracing_state())
            _set_tracing_state(None)
        stack.enter_context(_disable_current_modes())
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(no_autocast())
        stack.enter_context(forward_ad._set_fwd_grad_enabled(False))
        stack.enter_context(torch.no_grad())
        yield


@contextmanager
def recording_operators() -> Iterator[list[str]]:
    """The list gets the names of the operators that PyTorch's composite ones turn into."""
    names: list[str] = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            names.append(func.name())
            return func(*args, **kwargs or {})

    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients), Recorder():  # type: ignore[no-untyped-call]
        yield names


def _sets_device(mode: Any) -> bool:
    return isinstance(mode, DeviceContext)


def _function_modes() -> list[Any]:
    return list(overrides._get_current_function_mode_stack())


def _set_function_modes(modes: Iterable[Any]) -> None:
    for _ in _function_modes():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
