"""A `Memo` remembers what to run for a call that has been seen before."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from tilewright._gpu.probe import sms_of_stream
from tilewright._torch.tensors import guard_for

T = TypeVar("T")
Guard = Callable[[Any], bool]

LIMIT = 16384


class Memo(Generic[T]):
    """Reading a tensor's attributes one by one from Python takes a third of a torch.mm call.

    So the key holds only what is cheap, and one C++ call for each tensor checks the rest:
    type, dtype, device, sizes, strides, requires_grad, lazy negation, autocast and inference mode.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[list[tuple[int, Guard]], T]]] = {}
        self._count = 0

    def find(self, key: Hashable, tensors: Sequence[Tensor | None]) -> T | None:
        """`key` must tell which of the tensors are None."""
        for guards, value in self._entries.get(key, ()):
            for position, accepts in guards:
                if not accepts(tensors[position]):
                    break
            else:
                return value
        return None

    def find_for_stream(
        self, key: Hashable, tensors: Sequence[Tensor | None]
    ) -> tuple[Hashable, T | None]:
        """A stream with part of a card has keys of its own. Asking is too slow for every call."""
        if key is None or tensors[0] is None or not (sms := sms_of_stream(tensors[0].device)):
            return key, None
        return (key, sms), self.find((key, sms), tensors)

    def add(self, key: Hashable, tensors: Sequence[Tensor | None], value: T) -> None:
        if self._count >= LIMIT:
            self._entries.clear()
            self._count = 0
        # One guard for all would refuse a tensor that is passed twice.
        guards = [(i, guard_for(tensor)) for i, tensor in enumerate(tensors) if tensor is not None]
        self._entries.setdefault(key, []).append((guards, value))
        self._count += 1

    def forget(self, key: Hashable) -> None:
        self._count -= len(self._entries.pop(key, ()))
