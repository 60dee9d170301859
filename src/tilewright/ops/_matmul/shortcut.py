"""A converted layer repeats its last call without our dispatch, if no gradient is needed.

A decoding step is bound by the host, and finds the CPU's caches cold: each question that a layer
asks slows it by about 0.5%. So the environment and PyTorch's switches are read once in a pass.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, float32, is_grad_enabled

from tilewright._core import settings
from tilewright._core.search import buckets
from tilewright._core.store.bundle import open_store
from tilewright._gpu.cuda_driver import OtherSMsError
from tilewright._torch.machinery import may_be_intercepted, never_trace
from tilewright._torch.switches import is_deterministic, products_use_tf32
from tilewright._torch.tensors import guard_for
from tilewright._tuner.memo import LIMIT
from tilewright._tuner.task import Route

MAX_CONDITIONS = 64

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]  # None if it cannot take them
Table = dict[Hashable, "Chosen"]  # under one set of conditions, by call


@dataclass(slots=True, eq=False)
class Chosen:
    """It holds for as long as its table does, for an input of one size and type."""

    table: Table | None = None
    elements: int = 0
    dtype: object = None
    kernel: Kernel | None = None  # None is for PyTorch's own
    is_miss: bool = False


@dataclass(slots=True)
class Pass:
    """A pass through a model begins when a layer's `place` is not after the last one's."""

    overrides: object = None  # that it began under
    table: Table = field(default_factory=dict)
    place: int = 0  # of the layer that ran last


PASS = Pass()
_by_conditions: dict[Hashable, Table] = {}


@dataclass(slots=True, eq=False)
class Shortcut:
    """Each layer has one."""

    place: int
    last: Chosen = field(default_factory=Chosen)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcut, (self.place,)

    def find(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Chosen | None:
        table = PASS.table
        if self.place <= PASS.place or PASS.overrides is not settings.raw_overrides():
            table = _read_conditions()
        PASS.place = self.place
        if (found := table.get(key := _key(x, weight, bias))) is None:
            if not _must_miss(table, x, weight, bias):
                return None
            found = _enter(table, key, x, None, is_miss=True)
        self.last = found
        return found


never_trace(Shortcut.find)  # Dynamo would, once it has given up on the layer


def add(x: Tensor, weight: Tensor, bias: Any, kernel: Route | None, is_miss: bool) -> None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    is_aligned = not any(tensor.data_ptr() & 15 for tensor in tensors)
    if is_grad_enabled() or not (weight.is_contiguous() and is_aligned):
        return
    table, guarded = _read_conditions(), _guarded(kernel, tensors) if kernel else None
    chosen = _enter(table, _key(x, weight, bias), x, guarded, is_miss)
    if is_miss and x.is_contiguous() and settings.current().buckets:
        table[_key(x, weight, bias, by_bucket=True)] = chosen


def _enter(table: Table, key: Hashable, x: Tensor, kernel: Kernel | None, is_miss: bool) -> Chosen:
    if len(table) >= LIMIT:
        table.clear()
    # TF32's switch is too slow to read for every type, so fp32 is looked up in each call.
    dtype = None if x.dtype is float32 else x.dtype
    chosen = table[key] = Chosen(table, x.numel(), dtype, kernel, is_miss)
    return chosen


def _must_miss(table: Table, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """With nothing stored, no size in a bucket that has missed can have a winner of its own."""
    has_missed = x.numel() >= weight.shape[-1] > 0 and _key(x, weight, bias, True) in table
    return has_missed and open_store(settings.current()).is_empty()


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

    never_trace(run)
    return run


def _read_conditions() -> Table:
    if len(_by_conditions) >= MAX_CONDITIONS:
        _by_conditions.clear()
    table = _by_conditions.setdefault((settings.fingerprint(), is_deterministic()), {})
    PASS.overrides, PASS.table = settings.raw_overrides(), table
    return table


def _key(x: Tensor, weight: Tensor, bias: Tensor | None, by_bucket: bool = False) -> Hashable:
    size = buckets.of_side(x.numel() // weight.shape[-1]) if by_bucket else x.numel()
    uses_tf32 = x.dtype is float32 and products_use_tf32()
    return size, by_bucket, weight.shape, x.dtype, uses_tf32, x.is_contiguous(), bias is None
