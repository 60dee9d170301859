"""A `Matmul` is a matrix multiplication as plain data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any, ClassVar, TypeVar

from tilewright._core.device import Device
from tilewright._core.problem import VECTOR_BYTES, Problem, View
from tilewright._core.search import buckets
from tilewright._core.trial import Candidate
from tilewright.ops._gemm.activation import activation_named

AXES = {"a": "bmk", "b": "bkn", "scale_a": ".m.", "squares": ".m."} | dict.fromkeys(
    ("out", "bias", "residual"), "bmn"
)

P = TypeVar("P", bound="Matmul")
T = TypeVar("T", bound="TiledProblem")


@dataclass(frozen=True)
class Operand(View):
    """An operand is a view of [batch, rows, columns]."""

    rank = 3

    @classmethod
    def dense(cls, dtype: str, shape: Sequence[int], column_major: bool = False) -> "Operand":
        _, rows, cols = shape
        inner = (1, rows) if column_major else (cols, 1)
        return cls.of(dtype, shape, (rows * cols, *inner))

    @cached_property
    def transposed(self) -> "Operand":
        (batch, rows, cols), (between, row, col) = self.shape, self.strides
        return replace(self, shape=(batch, cols, rows), strides=(between, col, row))

    @cached_property
    def row_alignment_bytes(self) -> int:
        """Every row starts at a multiple of this. It is one element if rows are not contiguous."""
        batch, row, col = self.strides
        if col != 1 or (row == 0 and self.shape[1] > 1):
            return self.item_bytes
        return gcd(VECTOR_BYTES, self.misalignment_bytes, gcd(batch, row) * self.item_bytes)

    @cached_property
    def has_aligned_rows(self) -> bool:
        return self.row_alignment_bytes == VECTOR_BYTES

    @cached_property
    def vector(self) -> int:
        """This is the widest access along a row, in elements, that never crosses the row's end."""
        return gcd(self.row_alignment_bytes // self.item_bytes, self.shape[2])

    @cached_property
    def has_whole_vectors(self) -> bool:
        return self.vector * self.item_bytes == VECTOR_BYTES

    @property
    def loads_by_vector(self) -> bool:
        """Whether a pointer kernel can read an [M or N, K] operand 16 bytes at a time."""
        return self.has_aligned_rows or self.transposed.has_whole_vectors

    def compact(self) -> "Operand":
        """The gaps close up. The strides keep their order, and what each is a multiple of."""
        strides, covered = list(self.strides), 1
        for axis in sorted(range(3), key=lambda axis: self.strides[axis]):
            if strides[axis] > covered:
                least = max(covered, 2)  # only a stride of 1 may become 1
                strides[axis] = least + (strides[axis] - least) % 16
            covered += (self.shape[axis] - 1) * strides[axis]
        return self if (*strides,) == self.strides else replace(self, strides=(*strides,))


@dataclass(frozen=True)
class TiledProblem(Problem):
    """Products and convolutions share these. Each has the fields `activation` and `tf32`."""

    def for_device(self: T, device: Device) -> T:
        return self if device.has_tf32 else replace(self, tf32=False)  # type: ignore[call-arg]

    @classmethod
    def from_key(cls: type[T], described: Mapping[str, Any]) -> T:
        if (name := dict(described).get("activation")) is not None and not activation_named(name):
            raise ValueError(f"this release has no activation {name!r}")
        return super().from_key(described)

    @staticmethod
    def summary(candidate: Candidate) -> str:
        """The tile reads as M x N x K. Warps, stages and whatever is unusual follow it."""
        knobs = dict(candidate.params)
        if candidate.backend == "torch":
            return " ".join([candidate.family, *(f"in {value}" for value in knobs.values())])
        words = [
            candidate.family,
            "{block_m}x{block_n}x{block_k} w{warps} s{stages}".format(**knobs),
        ]
        marks = {"split": f"/{knobs.get('split')}", "tail": "+tail", "slide": "slid"}
        marks |= {"pack_a": "packed", "pack_b": "packed"}
        marks |= {"swap": "swapped", "staging": "lean", "cluster": "paired"}
        return " ".join([*words, *{mark: None for knob, mark in marks.items() if knob in knobs}])


@dataclass(frozen=True)
class Matmul(TiledProblem):
    """It computes `out = activation(alpha * a @ b + beta * bias) + residual`."""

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

    view = Operand
    always_keyed: ClassVar[tuple[str, ...]] = ("bias", "residual", "activation", "tf32")
    always_keyed += ("has_alpha", "has_beta", "wide_index")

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

    @cached_property
    def transposed(self) -> "Matmul":
        """This writes the same memory, as `out.T = b.T @ a.T`."""
        turned: dict[str, Any] = {name: view.transposed for name, view in self.operands.items()}
        return replace(self, **turned | {"a": turned["b"], "b": turned["a"]})

    @property
    def row_axis(self) -> str:
        return "m"

    @property
    def rows(self) -> int:
        return self.m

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
        return precision_of(self.a, self.tf32)

    def multiplies_by_fma(self, device: Device) -> bool:
        """Triton does not use Turing's tensor cores."""
        return self.precision == "fp32" or device.capability == 75

    @property
    def a_reuse(self) -> float:
        """This many elements of `a` are the same memory."""
        return 1.0

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def canonical(self: "P") -> "P":
        compacted = {name: operand.compact() for name, operand in self.operands.items()}
        if compacted == self.operands and self.wide_index == self.needs_wide_index:
            return self
        return replace(self, wide_index=self.needs_wide_index, **compacted)

    def bucketed(self: "P", varying: str) -> "P":
        """`varying` holds any of b, m, n and k."""
        return self._resized(lambda axis, n: self.bucket(axis, n) if axis in varying else n)

    def with_rows(self: "P", rows: int) -> "P":
        """An operand that has one row for all keeps it."""
        return self._resized(lambda axis, n: rows if axis == self.row_axis and n > 1 else n)

    def _resized(self: "P", size_of: Callable[[str, int], int]) -> "P":
        resized = {
            name: operand.resized([*map(size_of, AXES.get(name, "..."), operand.shape)])
            for name, operand in self.operands.items()
        }
        return replace(self, wide_index=False, **resized)

    def bucket(self, axis: str, size: int) -> int:
        return buckets.power_of_two(size) if axis == "b" else buckets.of_side(size)

    def __str__(self) -> str:
        sizes = (self.batch,) * (self.batch > 1) + (self.m, self.n, self.k)
        extras: list[Any] = [self.bias and "bias", self.activation, self.residual and "residual"]
        extras.append(self.batch_invariant and "invariant")
        name = "+".join(["matmul", *filter(None, extras)])
        return f"{name} {'x'.join(map(str, sizes))} {'tf32' if self.tf32 else self.a.dtype}"


def precision_of(operand: View, tf32: bool) -> str:
    if operand.dtype == "fp32":
        return "tf32" if tf32 else "fp32"
    return f"{8 * operand.item_bytes}-bit"
