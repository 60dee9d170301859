"""A matrix multiplication as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import gcd
from typing import TypeVar

from tilewright._core import buckets
from tilewright._core.dtypes import ITEM_BYTES

VECTOR_BYTES = 16
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
ADD_RELU = "add_relu"  # for convolutions: a ReLU that comes after the residual

AXES = {"a": "bmk", "b": "bkn", "scale_a": ".m."} | dict.fromkeys(
    ("out", "bias", "residual"), "bmn"
)

# Marks a field that is left out of the store's key at its default, so that older results still hit.
KEYED_IF_SET = {"keyed_if_set": True}

Triple = tuple[int, int, int]
P = TypeVar("P", bound="Matmul")


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last."""
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in pairs)


def strides_like(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Dense for `shape`, in the order of `strides`. An axis of stride 0 keeps it."""
    dense, covered = [0] * len(shape), 1
    for _, axis in sorted((stride, axis) for axis, stride in enumerate(strides) if stride):
        dense[axis], covered = covered, covered * shape[axis]
    return dense


@dataclass(frozen=True)
class Operand:
    """A [batch, rows, columns] view. An axis that is broadcast, or one long, has stride 0."""

    dtype: str
    shape: Triple
    strides: Triple
    misalignment_bytes: int = 0  # of the first element, from a 16-byte boundary

    @classmethod
    def of(cls, dtype: str, shape: Triple, strides: Triple, address: int = 0) -> "Operand":
        batch, row, col = (s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))
        return cls(dtype, shape, (batch, row, col), address % VECTOR_BYTES)

    @classmethod
    def dense(cls, dtype: str, shape: Triple, column_major: bool = False) -> "Operand":
        _, rows, cols = shape
        inner = (1, rows) if column_major else (cols, 1)
        return cls.of(dtype, shape, (rows * cols, *inner))

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def span(self) -> int:
        return span_of(self.shape, self.strides)

    @cached_property
    def distinct_bytes(self) -> int:
        count = self.item_bytes
        for extent, stride in zip(self.shape, self.strides, strict=True):
            count *= extent if stride else 1
        return count

    @cached_property
    def transposed(self) -> "Operand":
        (batch, rows, cols), (between, row, col) = self.shape, self.strides
        return replace(self, shape=(batch, cols, rows), strides=(between, col, row))

    @cached_property
    def row_alignment_bytes(self) -> int:
        """What every row's start is a multiple of; one element if rows are not contiguous."""
        batch, row, col = self.strides
        if col != 1 or (row == 0 and self.shape[1] > 1):
            return self.item_bytes
        return gcd(VECTOR_BYTES, self.misalignment_bytes, gcd(batch, row) * self.item_bytes)

    @cached_property
    def has_aligned_rows(self) -> bool:
        return self.row_alignment_bytes == VECTOR_BYTES

    @cached_property
    def vector(self) -> int:
        """The widest access along a row, in elements, that never crosses the row's end."""
        return gcd(self.row_alignment_bytes // self.item_bytes, self.shape[2])

    @cached_property
    def has_whole_vectors(self) -> bool:
        return self.vector * self.item_bytes == VECTOR_BYTES

    def resized(self, shape: Sequence[int]) -> "Operand":
        """Dense and aligned, with the axes in the same order."""
        return Operand.of(self.dtype, tuple(shape), strides_like(self.strides, shape))  # type: ignore[arg-type]

    def compact(self) -> "Operand":
        """Closes the gaps, keeping the order of the strides and what each is a multiple of."""
        strides, covered = list(self.strides), 1
        for axis in sorted(range(3), key=lambda axis: self.strides[axis]):
            if strides[axis] > covered:
                least = max(covered, 2)  # only a stride of 1 may become 1
                strides[axis] = least + (strides[axis] - least) % 16
            covered += (self.shape[axis] - 1) * strides[axis]
        return replace(self, strides=(strides[0], strides[1], strides[2]))


@dataclass(frozen=True)
class Matmul:
    """out = activation(alpha * a @ b + beta * bias) + residual"""

    a: Operand
    b: Operand
    out: Operand
    bias: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None
    has_alpha: bool = False
    has_beta: bool = False
    tf32: bool = False
    wide_index: bool = False  # kept from operands that reached past 2**31 before compacting

    @cached_property
    def batch(self) -> int:
        return self.out.shape[0]

    @cached_property
    def m(self) -> int:
        return self.out.shape[1]

    @cached_property
    def n(self) -> int:
        return self.out.shape[2]

    @cached_property
    def k(self) -> int:
        return self.a.shape[2]

    @property
    def operands(self) -> dict[str, Operand]:
        """Those present, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Operand)}

    @property
    def step_limit(self) -> int:
        """No step need be deeper than this."""
        return self.k

    @property
    def has_bytes(self) -> bool:
        return 1 in (self.a.item_bytes, self.b.item_bytes)

    @cached_property
    def needs_wide_index(self) -> bool:
        # The margin covers the padding of a packed copy, and of the last tile.
        return self.wide_index or any(
            max(op.span, op.shape[0] * (op.shape[1] + 256) * (op.shape[2] + 256)) >= 2**31
            for op in self.operands.values()
        )

    @cached_property
    def precision(self) -> str:
        if self.a.dtype == "fp32":
            return "tf32" if self.tf32 else "fp32"
        return f"{8 * self.a.item_bytes}-bit"

    @property
    def a_reuse(self) -> float:
        """How many elements of `a` are the same memory."""
        return 1.0

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @cached_property
    def dram_bytes(self) -> int:
        return sum(operand.distinct_bytes for operand in self.operands.values())

    def canonical(self: "P") -> "P":
        """The same for all problems that compile alike and can share a choice."""
        compacted = {name: operand.compact() for name, operand in self.operands.items()}
        return replace(self, wide_index=self.needs_wide_index, **compacted)  # type: ignore[arg-type]

    def bucketed(self: "P", varying: str) -> "P":
        """The problem that is tuned for all like it. `varying` holds any of b, m, n and k."""
        resized = {}
        for name, operand in self.operands.items():
            axes = zip(AXES.get(name, "..."), operand.shape, strict=True)
            shape = [self.bucket(axis, size) if axis in varying else size for axis, size in axes]
            resized[name] = operand.resized(shape)
        return replace(self, wide_index=False, **resized)  # type: ignore[arg-type]

    def bucket(self, axis: str, size: int) -> int:
        return buckets.power_of_two(size) if axis == "b" else buckets.of_side(size)

    def __str__(self) -> str:
        sizes = (self.batch,) * (self.batch > 1) + (self.m, self.n, self.k)
        extras = [self.bias and "bias", self.activation, self.residual and "residual"]
        name = "+".join(["matmul", *filter(None, extras)])  # type: ignore[list-item]
        return f"{name} {'x'.join(map(str, sizes))} {'tf32' if self.tf32 else self.a.dtype}"
