"""An `EightBit` is a product of 8-bit matrices as plain data."""

from dataclasses import dataclass

from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.problem import Matmul, Operand

NAMES = {"i8": "int8", "fp8e4nv": "e4m3", "fp8e5": "e5m2"}


@dataclass(frozen=True)
class EightBit(Matmul):
    """It computes `out = (a * scale_a) @ (b * scale_b) + bias`."""

    scale_a: Operand | None = None  # [1, M or 1, 1], or by block [1, M, blocks of K]
    scale_b: Operand | None = None  # [1, 1, N or 1], or by block [1, blocks of K, blocks of N]
    by_block: bool = False
    promotes: bool = False  # fp8 sums leave the tensor cores after each block of K

    always_keyed = ("scale_a", "scale_b", "by_block", "promotes")

    @property
    def is_int8(self) -> bool:
        return self.a.dtype == "i8"

    @property
    def step_limit(self) -> int:
        return min(self.k, SCALE_BLOCK) if self.by_block else self.k

    def __str__(self) -> str:
        name = ("int8_mm" if self.is_int8 else "scaled_mm") + "+bias" * (self.bias is not None)
        types = " by ".join(dict.fromkeys(NAMES[operand.dtype] for operand in (self.a, self.b)))
        mode = " by block" * self.by_block + " fast" * (not self.is_int8 and not self.promotes)
        return f"{name} {self.m}x{self.n}x{self.k} {types}{mode}"
