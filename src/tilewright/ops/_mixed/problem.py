"""A `Mixed` is a product with quantised weights as plain data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tilewright._core.columns import cdiv
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._mixed.kernels.arguments import SQUARES_RUN


@dataclass(frozen=True)
class Mixed(Matmul):
    """It computes `out = a @ ((b - zero) * scale) + bias`, where `b` is as it is stored.

    The backend may fold in more. A norm ahead scales the product's rows, a gate then joins the
    halves of its columns, the residual is added, and the result is prepared for the next norm.
    """

    scale: Operand | None = None  # [1, groups, N or 1]
    group_size: int | None = None  # if the last is short
    zero: Operand | None = None  # of the shape of `scale`
    is_gated: bool = False  # `out` is `activation(first half) * second half`
    squares: Operand | None = None  # [1, M, runs of K], which the product before has summed
    next_norm: Operand | None = None  # [1, 1, N], that norm's weight
    norm_adds_one: bool = False  # to that weight

    always_keyed = ("scale",)

    @cached_property
    def n(self) -> int:
        """Count the weights' columns."""
        return self.b.shape[2]

    @property
    def is_fused(self) -> bool:
        return bool(self.is_gated or self.squares or self.residual or self.next_norm)

    @property
    def norm_outputs(self) -> tuple[Operand, Operand]:
        """Give what the next norm needs: the weighted result, and partial sums of squares."""
        _, m, n = self.out.shape
        return self.out, Operand.dense("fp32", (1, m, cdiv(n, SQUARES_RUN)))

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
            replace(self.out, shape=(1, self.m, self.n)).transposed,
            self.bias and self.bias.transposed,
            self.residual and self.residual.transposed,
            wide_index=self.needs_wide_index,
            source=self,
        )

    def __str__(self) -> str:
        weights = "fp8" if self.is_fp8 else f"int{self.bits}"
        weights += f" in groups of {self.group}" * (self.group is not None)
        weights += " with zero points" * (self.zero is not None)
        steps: list[Any] = [self.squares and "norm", "mixed_mm", self.bias and "bias"]
        steps += [self.is_gated and "gate", self.activation, self.residual and "residual"]
        steps.append(self.next_norm and "next norm")
        name = "+".join(filter(None, steps))
        return f"{name} {self.m}x{self.n}x{self.k} {self.a.dtype} by {weights}"


@dataclass(frozen=True)
class Swapped(Matmul):
    """The kernels compute this product: the transpose, with the widened weights as `a`."""

    source: Mixed = field(kw_only=True)

    @property
    def has_bytes(self) -> bool:
        return self.source.has_bytes
