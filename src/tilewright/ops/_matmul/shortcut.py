"""Where PyTorch's own call has been chosen, a converted layer makes it without our dispatch.

A decoding step is bound by the host, and finds the CPU's caches cold: each question that a layer
asks slows it by about 0.5%. PyTorch takes any tensors, so this needs none of the guards that a
kernel of ours does, and it reads the environment and PyTorch's switches only once in a pass.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, float32, is_grad_enabled

from tilewright._core.counts import COUNTS
from tilewright._core.settings import fingerprint, raw_overrides
from tilewright._torch.machinery import never_trace
from tilewright._torch.switches import is_deterministic, products_use_tf32
from tilewright._tuner.memo import LIMIT

Chosen = dict[Hashable, bool]  # whether each call that is left to PyTorch is a miss
MAX_CONDITIONS = 64

_by_conditions: dict[Hashable, Chosen] = {}
_pass: tuple[object, Chosen] = None, {}  # with the overrides that it began under
_place = 0  # of the layer that ran last


def add(x: Tensor, weight: Tensor, bias: Tensor | None, is_miss: bool) -> None:
    if weight.is_contiguous() and not is_grad_enabled():
        if len(chosen := _read_conditions()) >= LIMIT:
            chosen.clear()
        chosen[_key(x, weight, bias)] = is_miss


class Shortcut:
    """Each layer has one. A pass begins when a layer's `place` is not after the last one's."""

    __slots__ = ("_last", "_place")

    def __init__(self, place: int) -> None:
        self._place = place
        self._last: tuple[Any, ...] = (None,) * 5

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcut, (self._place,)

    def applies(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """If the answer is yes, the call has been counted."""
        global _place
        if type(x) is not Tensor or is_grad_enabled():
            return False
        overrides, chosen = _pass
        if self._place <= _place or overrides is not raw_overrides():
            chosen = _read_conditions()
        _place = self._place
        among, count, elements, dtype, is_miss = self._last
        if not (
            among is chosen and len(chosen) == count and x.numel() == elements and x.dtype is dtype
        ):
            is_miss = chosen.get(_key(x, weight, bias))
            if x.dtype is not float32:  # TF32's switch is too slow to read for every type
                self._last = chosen, len(chosen), x.numel(), x.dtype, is_miss
        if is_miss is None:
            return False
        COUNTS.misses += is_miss
        return True


never_trace(Shortcut.applies)  # Dynamo would, once it has given up on the layer


def _read_conditions() -> Chosen:
    global _pass
    if len(_by_conditions) >= MAX_CONDITIONS:
        _by_conditions.clear()
    chosen = _by_conditions.setdefault((fingerprint(), is_deterministic()), {})
    _pass = raw_overrides(), chosen
    return chosen


def _key(x: Tensor, weight: Tensor, bias: Tensor | None) -> Hashable:
    uses_tf32 = x.dtype is float32 and products_use_tf32()
    return x.numel(), weight.shape, x.dtype, uses_tf32, x.is_contiguous(), bias is None
