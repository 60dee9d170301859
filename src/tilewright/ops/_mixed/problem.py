"""A `Mixed` is a product with quantised weights as plain data."""

from dataclasses import dataclass, field
from functools import cached_property

from tilewright.ops._gemm.problem import Matmul, Operand


@dataclass(frozen=True)
class Mixed(Matmul):
    """It computes `out = a @ ((b - zero) * scale) + bias`, where `b` is as it is stored."""

    scale: Operand | None = None  # [1, groups, N or 1]
    group_size: int | None = None  # if the last is short
    zero: Operand | None = None  # of the shape of `scale`

    always_keyed = ("scale",)

    @property
    def bits(self) -> int:
        return 8 if self.b.item_bytes == 1 else 4

    @property
    def is_fp8(self) -> bool:
        return self.b.dtype.startswith("fp8")

    @property
    def group(self) -> int | None:
        """This many weights along K share a scale. It is None if all do."""
        if not self.scale or self.scale.shape[1] == 1:
            return None
        return self.group_size or self.k // self.scale.shape[1]

    @cached_property
    def swapped(self) -> "Swapped":
        return Swapped(
            Operand.dense(self.a.dtype, (1, self.n, self.k)),
            self.a.transposed,
            self.out.transposed,
            self.bias and self.bias.transposed,
            wide_index=self.needs_wide_index,
            source=self,
        )

    def __str__(self) -> str:
        weights = "fp8" if self.is_fp8 else f"int{self.bits}"
        weights += f" in groups of {self.group}" * (self.group is not None)
        weights += " with zero points" * (self.zero is not None)
        name = "mixed_mm" + "+bias" * (self.bias is not None)
        return f"{name} {self.m}x{self.n}x{self.k} {self.a.dtype} by {weights}"


@dataclass(frozen=True)
class Swapped(Matmul):
    """The kernels compute this product: the transpose, with the widened weights as `a`."""

    source: Mixed = field(kw_only=True)

    @property
    def has_bytes(self) -> bool:
        return self.source.has_bytes
