"""A dry run calls the `autograd.Function` in progress again, on tensors that have no data.

It is for a forked process alone, as it leaves PyTorch patched. PyTorch's fake tensors would not do
there: their device guards call CUDA, which a fork cannot use.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import function
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tilewright._core.patches import DRY_RUN

META = torch.device("meta")
MAX_OFFSETS = 2**16
MAX_HOST_BYTES = 2**24  # a larger tensor on the host loses its data too, as a write would copy it
CUDA_QUESTIONS = ["cuda._is_in_bad_fork", "cuda.graphs._cuda_isCurrentStreamCapturing"]
CUDA_QUESTIONS += ["cuda._exchange_device", "cuda._maybe_exchange_device"]
CUDA_QUESTIONS += ["_C._cuda_getDevice", "_C._cuda_setDevice"]


def is_possible(where: torch.device) -> bool:
    """A dry run ends silently at any error, so the private names that it needs are tried here."""
    with DRY_RUN.guard():
        attrgetter("autograd.function.BackwardCFunction.apply", "_C.PyTorchFileWriter")(torch)
        attrgetter("_backward_cls._forward_cls")(_Empty)
        if where.type == "cuda":
            attrgetter(*CUDA_QUESTIONS)(torch)
    return DRY_RUN.fault is None


class _Empty(torch.autograd.Function):
    pass


def may_be_in_function() -> bool:
    """This goes by names, since reading a frame's variables would keep their tensors alive."""
    codes = (frame.f_code for frame, _ in walk_stack(sys._getframe()))
    return any(c.co_name in ("forward", "backward") and "self" not in c.co_varnames for c in codes)


def offsets_among(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """Shapes may depend on a few integers, such as sequences' offsets, so these keep their data."""
    integers = (t for t in tensors if t.dtype in (torch.int32, torch.int64))
    return {id(t): t.cpu() for t in integers if t.dim() <= 1 and t.numel() <= MAX_OFFSETS}


def dry_run(where: torch.device, offsets: dict[int, Tensor]) -> None:
    """This runs the innermost Function's method, and then `backward` if that is still to come."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _cut_off(where)
    calls = [(frame, args) for frame, _ in walk_stack(sys._getframe()) if (args := _args(frame))]
    context: Any = next(a[0] for _, a in calls if isinstance(a[0], function.BackwardCFunction))
    # The outermost of its calls has the arguments as they were before any decorator.
    frame, args = next(call for call in reversed(calls) if call[1][0] is context)
    with _WithoutData(where, offsets), saved_tensors_hooks(_same, _same):  # not a checkpoint's
        if frame.f_globals is vars(function):  # the engine's call of `backward`
            getattr(context, frame.f_code.co_name)(*args[1:])
            return
        # Inside `forward`, only the context shows whether the caller had gradients on.
        with torch.set_grad_enabled(bool(context.next_functions)):
            results = context._forward_cls.apply(*args[1:])
        _run_backward(results if isinstance(results, tuple) else (results,))


def _args(frame: FrameType) -> list[Any]:
    """These are the positional ones as they are now, which is enough for a guess."""
    names, rest, _, values = inspect.getargvalues(frame)
    named = [values.get(name) for name in names[: frame.f_code.co_argcount]]
    others = values.get(rest or "")
    return [*named, *others] if isinstance(others, tuple | list) else named


def _run_backward(results: tuple[Any, ...]) -> None:
    """Autograd's engine refuses to run in a fork, so the node is called directly."""
    gradients = [torch.empty_like(r) if isinstance(r, Tensor) else None for r in results]
    if node := next(filter(None, (getattr(r, "grad_fn", None) for r in results)), None):
        node.apply(*gradients)


def _same(value: Any) -> Any:
    return value


def _cut_off(where: torch.device) -> None:
    """Questions about the current GPU are answered without CUDA. Its properties are cached."""
    native: Any = torch._C
    cuda: Any = torch.cuda
    native.PyTorchFileWriter = None  # `torch.save` opens its file where no audit hook sees it
    if where.type == "cuda":
        cuda._is_in_bad_fork = cuda.graphs._cuda_isCurrentStreamCapturing = bool
        cuda._exchange_device = cuda._maybe_exchange_device = lambda _: where.index
        native._cuda_getDevice, native._cuda_setDevice = lambda: where.index, _same


class _WithoutData(TorchFunctionMode):
    """What would be on the device is a meta tensor, which says that it is on the device."""

    def __init__(self, where: torch.device, offsets: dict[int, Tensor]) -> None:
        self._where, self._offsets = where, offsets
        self._answers = {"device": where, "is_cuda": where.type == "cuda", "is_meta": False}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if name == "device" and id(args[0]) in self._offsets:
                return torch.device("cpu")  # so that what is computed from them has data too
            return self._answers[name] if args[0].is_meta and name in self._answers else func(*args)
        args, kwargs = tree_map(self._moved, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _moved(self, value: Any) -> Any:
        if id(value) in self._offsets:
            return self._offsets[id(value)]
        if isinstance(value, torch.device | str):
            return META if str(value).partition(":")[0] == self._where.type else value
        if not isinstance(value, Tensor) or value.is_meta:
            return value
        if value.device.type != self._where.type and value.nbytes <= MAX_HOST_BYTES:
            return value
        size = value.untyped_storage().nbytes() // value.itemsize
        storage = torch.empty(size, dtype=value.dtype, device=META)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())
