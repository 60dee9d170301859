"""A `Fused` is a fused product as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Any

from tilewright._core.search import buckets
from tilewright.ops._fused.fusions import FUSIONS, Fusion, Options, places_of
from tilewright.ops._gemm.problem import Matmul, Operand, TiledProblem

WEIGHTS, BIASES = ("b0", "b1", "b2"), ("bias0", "bias1", "bias2")
HEAD_NORMS = ("head_norm0", "head_norm1")
KEPT = ("gate", "up", "cos", "sin")  # each has a row for every row of `a`
INPUTS = ("a", *WEIGHTS, *BIASES, "norm", *HEAD_NORMS, *KEPT)  # in the order of their slots


@dataclass(frozen=True)
class Fused(TiledProblem):
    """The sums are `rms_norm(a) @ b + bias` for each weight. The outputs are dense."""

    kind: str  # the name of its fusion
    a: Operand
    b0: Operand
    b1: Operand | None = None
    b2: Operand | None = None
    bias0: Operand | None = None
    bias1: Operand | None = None
    bias2: Operand | None = None
    norm: Operand | None = None
    head_norm0: Operand | None = None
    head_norm1: Operand | None = None
    gate: Operand | None = None
    up: Operand | None = None
    cos: Operand | None = None
    sin: Operand | None = None
    activation: str | None = None
    gate_half: int | None = None
    norm_adds_one: bool = False
    cap: float | None = None
    unrotated: int = 0
    interleaved: bool = False
    tf32: bool = False
    wide_index: bool = False  # kept from operands that reached past 2**31 before compacting

    view = Operand

    @classmethod
    def from_key(cls, described: Mapping[str, Any]) -> "Fused":
        if (kind := dict(described).get("kind")) not in (*FUSIONS,):
            raise ValueError(f"this release has no fusion {kind!r}")
        if not (problem := super().from_key(described))._is_whole():
            raise ValueError(f"its operands are not those of the fusion {kind!r}")
        return problem

    def _is_whole(self) -> bool:
        fusion, (_, m, k), count = self.fusion, self.a.shape, len(self.weights)
        widths = [self.widths[0]] * 2 if fusion.is_paired else self.widths
        needed = {"a": (m, k)} | {b: (k, n) for b, n in zip(WEIGHTS, widths, strict=False)}
        optional = {bias: (1, n) for bias, n in zip(BIASES, widths, strict=False)} | {
            "norm": (1, k)
        }
        if fusion.reads_kept:
            needed |= dict.fromkeys(("gate", "up"), (m, widths[0]))
        if fusion.rotates:
            needed |= dict.fromkeys(("cos", "sin"), (m, self.rotary_size))
            optional |= dict.fromkeys(HEAD_NORMS, (1, self.head_size))
        shapes = {name: operand.shape[1:] for name, operand in self.operands.items()}
        fits = needed.items() <= shapes.items() <= (needed | optional).items()
        is_single = fusion.reads_kept or fusion.has_statistics
        return fits and (count == 1 if is_single else count > fusion.rotates)

    @property
    def fusion(self) -> Fusion:
        return FUSIONS[self.kind]

    @property
    def options(self) -> Options:
        return Options(*(getattr(self, name) for name in Options._fields))

    @cached_property
    def weights(self) -> list[Operand]:
        return [self.operands[name] for name in WEIGHTS if name in self.operands]

    @cached_property
    def kept(self) -> dict[str, Operand]:
        return {name: operand for name, operand in self.operands.items() if name in KEPT}

    @property
    def row_axis(self) -> str:
        return "m"

    @property
    def rows(self) -> int:
        return self.a.shape[1]

    @property
    def rotary_size(self) -> int:
        return self.cos.shape[2] if self.cos else 0

    @property
    def head_size(self) -> int:
        return self.rotary_size + self.unrotated

    @property
    def rotary_run(self) -> int:
        """The rotary embedding treats a head's columns alike in runs of this many."""
        return gcd(self.rotary_size // (1 if self.interleaved else 2), self.head_size)

    @cached_property
    def widths(self) -> list[int]:
        return [weight.shape[2] for weight in self.weights]

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        return places_of(self.fusion, len(self.weights), self.gate_half)

    @cached_property
    def outputs(self) -> list[Operand]:
        """One that holds two values side by side is seen as a batch of them."""
        m, indices = self.a.shape[1], [index for index, _ in self.places]
        shapes = [(indices.count(i), self.widths[i % len(self.widths)]) for i in sorted({*indices})]
        return [Operand.of(self.a.dtype, (h, m, n), (n, h * n, 1)) for h, n in shapes]

    @cached_property
    def product(self) -> Matmul:
        """The weights, side by side, would make this dense product. It has the same tiles."""
        (_, m, k), n, dtype = self.a.shape, sum(self.widths), self.a.dtype
        b = Operand.dense(dtype, (1, k, n), column_major=self.b0.strides[1] == 1)
        spans = (o.span + 256 * sum(o.strides) for o in (*self.operands.values(), *self.outputs))
        is_wide = self.wide_index or max(spans) >= 2**31
        out = Operand.dense(dtype, (1, m, n))
        options: dict[str, Any] = {"tf32": self.tf32, "batch_invariant": self.batch_invariant}
        return Matmul(self.a, b, out, wide_index=is_wide, **options)

    @property
    def flops(self) -> int:
        return self.product.flops

    @property
    def precision(self) -> str:
        return self.product.precision

    @cached_property
    def dram_bytes(self) -> int:
        return sum(o.distinct_bytes for o in (*self.operands.values(), *self.outputs))

    def canonical(self) -> "Fused":
        compacted: dict[str, Any] = {name: o.compact() for name, o in self.operands.items()}
        return replace(self, wide_index=self.product.needs_wide_index, **compacted)

    def bucketed(self, varying: str) -> "Fused":
        return self.with_rows(buckets.of_side(self.rows)) if "m" in varying else self

    def with_rows(self, rows: int) -> "Fused":
        tall = {"a": self.a} | self.kept
        resized: dict[str, Any] = {n: o.resized((1, rows, o.shape[2])) for n, o in tall.items()}
        return replace(self, wide_index=False, **resized)

    def __str__(self) -> str:
        has_bias = any(name in self.operands for name in BIASES)
        steps: list[Any] = [self.norm and "norm", self.kind, self.head_norm0 and "head_norm"]
        steps += [self.unrotated and "partial", self.interleaved and "interleaved"]
        steps.append(self.cap and "cap")
        steps += [has_bias and "bias", self.activation, self.batch_invariant and "invariant"]
        name = "+".join(filter(None, steps))
        widths = "+".join(map(str, self.widths[: 1 if self.fusion.is_paired else None]))
        sizes = f"{self.product.m}x{widths}x{self.product.k}"
        return f"{name} {sizes} {'tf32' if self.tf32 else self.a.dtype}"
