"""A converted layer repeats its last call without our dispatch, if no gradient is needed.

A decoding step is bound by the host, and finds the CPU's caches cold: each question that a layer
asks slows it by about 0.5%. So the environment and PyTorch's switches are read once in a pass.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, float32, is_grad_enabled
from torch.nn.functional import linear

from tilewright._core.counts import COUNTS
from tilewright._core.settings import fingerprint, raw_overrides
from tilewright._gpu.cuda_driver import OtherSMsError
from tilewright._torch.machinery import may_be_intercepted, never_trace
from tilewright._torch.switches import is_deterministic, products_use_tf32
from tilewright._torch.tensors import guard_for
from tilewright._tuner.memo import LIMIT
from tilewright._tuner.task import Route

MAX_CONDITIONS = 64

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]  # None if it cannot take them


class Chosen(NamedTuple):
    """This is what ran for one size. The first three fields say whether it still holds."""

    among: object = None  # the table that it is in
    elements: int = 0  # of the input
    dtype: object = None
    is_miss: bool = False
    kernel: Kernel | None = None  # None is for PyTorch's own


Table = dict[Hashable, Chosen]

_by_conditions: dict[Hashable, Table] = {}
_pass: tuple[object, Table] = None, {}  # with the overrides that it began under
_place = 0  # of the layer that ran last


def add(x: Tensor, weight: Tensor, bias: Any, kernel: Route | None, is_miss: bool) -> None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    is_aligned = not any(tensor.data_ptr() & 15 for tensor in tensors)
    if is_grad_enabled() or not (weight.is_contiguous() and is_aligned):
        return
    if len(table := _read_conditions()) >= LIMIT:
        table.clear()
    guarded = _guarded(kernel, tensors) if kernel else None
    table[_key(x, weight, bias)] = Chosen(table, x.numel(), x.dtype, is_miss, guarded)


class Shortcut:
    """Each layer has one. A pass begins when a layer's `place` is not after the last one's."""

    __slots__ = ("_last", "_place")

    def __init__(self, place: int) -> None:
        self._place, self._last = place, (*Chosen(),)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcut, (self._place,)

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The result is None if the call must go to `ops.linear`."""
        global _place
        if type(x) is not Tensor or is_grad_enabled():
            return None
        overrides, table = _pass
        if self._place <= _place or overrides is not raw_overrides():
            table = _read_conditions()
        _place = self._place
        among, elements, dtype, is_miss, kernel = self._last
        if not (among is table and x.numel() == elements and x.dtype is dtype):
            if (chosen := table.get(_key(x, weight, bias))) is None:
                return None
            is_miss, kernel = chosen.is_miss, chosen.kernel
            if x.dtype is not float32:  # TF32's switch is too slow to read for every type
                self._last = (*chosen,)  # a plain tuple unpacks faster
        if kernel:
            return kernel(x, weight, bias)
        if is_miss:
            COUNTS.misses += 1
        return linear(x, weight, bias)


never_trace(Shortcut.run)  # Dynamo would, once it has given up on the layer


def _guarded(kernel: Route, tensors: tuple[Tensor, ...]) -> Kernel:
    """PyTorch takes any tensors, but a kernel only such as it was planned for."""
    accepts, has_bias = guard_for(*tensors), len(tensors) == 3

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if bias is None:
            fits = not has_bias and accepts(x, weight)
        else:
            fits = has_bias and accepts(x, weight, bias) and not bias.data_ptr() & 15
        if not fits or (x.data_ptr() | weight.data_ptr()) & 15 or may_be_intercepted(x):
            return None
        try:
            return kernel(x, weight, bias, None, None, 1, 1)
        except OtherSMsError:
            return None

    return run


def _read_conditions() -> Table:
    global _pass
    if len(_by_conditions) >= MAX_CONDITIONS:
        _by_conditions.clear()
    table = _by_conditions.setdefault((fingerprint(), is_deterministic()), {})
    _pass = raw_overrides(), table
    return table


def _key(x: Tensor, weight: Tensor, bias: Tensor | None) -> Hashable:
    uses_tf32 = x.dtype is float32 and products_use_tf32()
    return x.numel(), weight.shape, x.dtype, uses_tf32, x.is_contiguous(), bias is None
