"""A `Problem` is a call as plain data: all that a choice depends on. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, cached_property
from math import prod
from typing import Any, ClassVar, TypeVar, cast

from tilewright._core.device import Device
from tilewright._core.dtypes import ITEM_BYTES
from tilewright._core.trial import Candidate

VECTOR_BYTES = 16

V = TypeVar("V", bound="View")
P = TypeVar("P", bound="Problem")


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The span counts the elements from the first to the last."""
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in pairs)


@dataclass(frozen=True)
class View:
    """A view is a tensor's type and layout. A broadcast axis, or one of size 1, has stride 0."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment_bytes: int = 0  # of the first element, from a 16-byte boundary

    rank: ClassVar[int | None] = None
    always_keyed: ClassVar[tuple[str, ...]] = ("misalignment_bytes",)

    @classmethod
    def of(
        cls: type[V], dtype: str, shape: Sequence[int], strides: Sequence[int], address: int = 0
    ) -> V:
        used = tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))
        return cls(dtype, tuple(shape), used, address % VECTOR_BYTES)

    @classmethod
    def from_key(cls: type[V], described: dict[str, Any]) -> V:
        described = described | {name: tuple(described[name]) for name in ("shape", "strides")}
        view = cls(**described)
        numbers = [*(size - 1 for size in view.shape), *view.strides, view.misalignment_bytes]
        are_counts = all(type(number) is int and 0 <= number < 2**62 for number in numbers)
        has_rank = len(view.shape) == len(view.strides) == (cls.rank or len(view.shape))
        if not (are_counts and has_rank and view.dtype in ITEM_BYTES):
            raise ValueError(f"{described} is no operand")
        return view

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def span(self) -> int:
        return span_of(self.shape, self.strides)

    @cached_property
    def distinct_bytes(self) -> int:
        extents = zip(self.shape, self.strides, strict=True)
        return self.item_bytes * prod(extent for extent, stride in extents if stride)

    def resized(self: V, shape: Sequence[int]) -> V:
        """The result is dense and aligned, with its axes in the same order."""
        strides, covered = [0] * len(shape), 1
        for _, axis in sorted((stride, axis) for axis, stride in enumerate(self.strides) if stride):
            strides[axis], covered = covered, covered * shape[axis]
        return self.of(self.dtype, shape, strides)


@dataclass(frozen=True)
class Problem(ABC):
    """Its fields are views and JSON scalars, or tuples of those scalars. `str` of it is for people.

    A field at its default is left out of the key, so a new field keeps the stored results. The
    exceptions are each class's `always_keyed`, which released keys spell out: never add to those.
    """

    view: ClassVar[type[View]] = View
    always_keyed: ClassVar[tuple[str, ...]] = ()
    # Every candidate then gives a row the same bits, at any number of rows. PyTorch's never do.
    batch_invariant: bool = field(default=False, kw_only=True)

    @property
    def row_axis(self) -> str:
        """This axis grows with a caller's batch, under the name that `bucketed` knows it by."""
        return ""

    @property
    def rows(self) -> int | None:
        """The result is None unless `with_rows` can change it."""
        return None

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    def precision(self) -> str:
        """This names the peak rate that its roofline uses."""
        return "fp32"

    @cached_property
    def operands(self) -> Mapping[str, Any]:
        names = _fields_of(type(self))
        return {name: value for name in names if isinstance(value := getattr(self, name), View)}

    @cached_property
    def dram_bytes(self) -> int:
        return sum(operand.distinct_bytes for operand in self.operands.values())

    @property
    def touched_bytes(self) -> int:
        """A call cannot move fewer, so its roofline rests on these."""
        return self.dram_bytes

    def canonical(self: P) -> P:
        """All problems that compile alike, and so can share a choice, give the same one."""
        return self

    def bucketed(self: P, varying: str) -> P:
        """The result is tuned for all problems that differ only in the `varying` axes."""
        return self

    def with_rows(self: P, rows: int) -> P:
        """The result is dense. One row has no stride, so there must be more to start from."""
        return self

    def for_device(self: P, device: Device) -> P:
        """The result drops any option that this card lacks."""
        return self

    @staticmethod
    def summary(candidate: Candidate) -> str:
        return str(candidate)

    def key(self) -> Any:
        return _keyed(self)

    @classmethod
    def from_key(cls: type[P], described: Mapping[str, Any]) -> P:
        readers: dict[type, Any] = {dict: cls.view.from_key, list: tuple}
        given = {n: readers.get(type(v), lambda v: v)(v) for n, v in dict(described).items()}
        problem = cls(**given)
        try:
            str(problem), problem.flops, problem.dram_bytes, hash(problem)
        except (AttributeError, IndexError, ZeroDivisionError) as error:
            raise ValueError(f"its problem is not whole: {error}") from None
        return problem


def _keyed(described: View | Problem) -> dict[str, Any]:
    key, kind = {}, cast(type, type(described))
    for name, unkeyed in _fields_of(kind).items():
        if (value := getattr(described, name)) != unkeyed:
            nests = hasattr(value, "always_keyed")
            key[name] = _keyed(value) if nests else [*value] if isinstance(value, tuple) else value
    return key


@cache
def _fields_of(kind: Any) -> dict[str, Any]:
    """Each name comes with the value at which a key leaves that field out."""
    always = {name for base in kind.__mro__ for name in vars(base).get("always_keyed", ())}
    return {f.name: MISSING if f.name in always else f.default for f in fields(kind)}
