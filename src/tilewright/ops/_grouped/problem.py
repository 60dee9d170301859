"""A `Grouped` is a grouped product as plain data. It knows its rows, but not their routing."""

from dataclasses import dataclass, replace
from functools import cached_property

from tilewright._core.columns import cdiv
from tilewright._core.search import buckets
from tilewright.ops._gemm.problem import Matmul, Operand


@dataclass(frozen=True)
class Grouped(Matmul):
    """By rows, [1, M, K] x [G, K, N] gives [1, M, N]. Along K, [1, M, K] x [1, K, N] is [G, M, N].

    A gathered operand has its own number of rows or, along K, of places.
    """

    along_k: bool = False
    alignment: int | None = None  # of the contiguous layout; None for offsets
    gathered: str | None = None
    scale_a: Operand | None = None  # [1, M or 1, 1], or by block [1, M, blocks of K]
    scale_b: Operand | None = None  # [G, 1, N or 1], or by block [G, blocks of K, blocks of N]
    by_block: bool = False

    always_keyed = ("along_k", "alignment", "gathered")

    @cached_property
    def groups(self) -> int:
        return (self.out if self.along_k else self.b).shape[0]

    @cached_property
    def k(self) -> int:
        return self.b.shape[1] if self.gathered == "a" else self.a.shape[2]

    @property
    def row_axis(self) -> str:
        return "k" if self.along_k else "m"

    @property
    def rows(self) -> int:
        return self.k if self.along_k else self.m

    @property
    def promotes(self) -> bool:
        """fp8 sums leave the tensor cores after each block of K."""
        return self.a.dtype.startswith("fp8")

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def touched_bytes(self) -> int:
        """With fewer rows than groups, some groups' weights are never read."""
        idle = 0 if self.along_k else max(self.groups - cdiv(self.m, self.alignment or 1), 0)
        return self.dram_bytes - self.b.distinct_bytes * idle // self.groups

    @cached_property
    def typical(self) -> Matmul:
        """An even routing would make this batched product of it."""
        size = cdiv(self.rows, self.groups)
        busy = min(self.groups, self.rows) if not self.along_k else self.groups
        m, k = (self.m, size) if self.along_k else (size, self.k)

        def batched(operand: Operand, rows: int, cols: int) -> Operand:
            return replace(operand, shape=(busy, rows, cols), strides=(16, *operand.strides[1:]))

        a, b, out = batched(self.a, m, k), batched(self.b, k, self.n), batched(self.out, m, self.n)
        product = Matmul(a, b, out, residual=self.residual and out, tf32=self.tf32)
        return replace(product, batch_invariant=self.batch_invariant)

    def bucket(self, axis: str, size: int) -> int:
        """A group has only its share of the rows, so the buckets do not widen as they grow."""
        unit = self.alignment or buckets.SIDES[0]
        return size if size == 1 else unit * buckets.power_of_two(cdiv(size, unit))

    def __str__(self) -> str:
        how = ["along K" if self.along_k else "by rows"]
        how += [f"aligned to {self.alignment}"] * (self.alignment is not None)
        how += [f"gathering {self.gathered}"] * (self.gathered is not None)
        how += ["scaled by block"] * self.by_block + ["invariant"] * self.batch_invariant
        sizes = f"{self.m}x{self.n}x{self.k} {'tf32' if self.tf32 else self.a.dtype}"
        return f"grouped_mm {sizes} in {self.groups} groups {', '.join(how)}"
