"""The planner turns a product with quantised weights and a config into launches."""

from dataclasses import replace
from typing import Any

from tilewright._core.device import Device
from tilewright._core.launch import Float, Int
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.kernels.arguments import ABSENT, Matrix, Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.steps import (
    IDENTITY,
    Cut,
    Epilogue,
    Gate,
    LinearCombination,
    Pair,
    PointerStore,
    RowVector,
)
from tilewright.ops._gemm.plan import BIAS, A, B, Planner, make_descriptor
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.kernels.arguments import (
    INTERLEAVED_ROW,
    PLANES,
    FinishNorm,
    FinishNormEarly,
    GroupScales,
    InterleaveRows,
    PrepareNorm,
    Weights,
)
from tilewright.ops._mixed.problem import Mixed, Swapped

SLOTS = ("a", "b", "bias", "zero", "out", "scale")
# Those that only a fused call has. The norm's epsilon follows them.
FUSED_SLOTS = (*SLOTS, "residual", "squares", "next_norm", "weighted", "next_squares")
ZERO, SCALE = SLOTS.index("zero"), SLOTS.index("scale")
RESIDUAL, SQUARES, NEXT_NORM, WEIGHTED, NEXT_SQUARES, EPS = range(len(SLOTS), len(FUSED_SLOTS) + 1)


class MixedPlanner(Planner):
    problem: Swapped
    config: MixedConfig
    kernels = f"{__package__}.kernels" + ".{0}:mixed_{0}"
    input_slots = (B, A)

    def __init__(self, problem: Mixed, config: MixedConfig, device: Device) -> None:
        self.first_scratch = EPS + 1 if problem.is_fused else len(SLOTS)
        super().__init__(problem.swapped, config, device)

    def pointer_args(self) -> dict[str, Any]:
        source = self.problem.source
        return {
            "weights": self._weights(self._matrix(B, source.b.transposed)),
            "inputs": self._matrix(A, self.problem.b),
            "groups": self._groups(source.scale and self._matrix(SCALE, source.scale.transposed)),
            "zeros": self._zeros(),
            "out": self._out(),
            "sizes": self._sizes(),
            "epilogue": self._epilogue(),
            "exchange": self._exchange(),
            "slices": self._slices(),
            **self._blocks(),
            "GATHER": self.config.partials_at_once(self.device),
        }

    def hopper_args(self) -> dict[str, Any]:
        source, config = self.problem.source, self.config
        tiling = self._tiling()
        scale_tiles = zero_tiles = None
        if source.scale and source.group:
            rows = config.block_k // int(config.span(self.problem))
            scale_tiles = make_descriptor(SCALE, source.scale, rows, tiling.rows)
        if source.zero:
            rows = int(config.zero_rows(self.problem))
            zero_tiles = make_descriptor(ZERO, source.zero, rows, tiling.rows)
        return {
            "weights": self._weights(self._words()),
            "inputs": self._tiled(*self.b, config.block_n),
            "groups": self._groups(scale_tiles),
            "zeros": zero_tiles,
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "epilogue": self._hopper_epilogue(tiling),
            "exchange": self._exchange(),
            "tiling": tiling,
        }

    def _tiling(self) -> Tiling:
        source, tiling = self.problem.source, super()._tiling()
        tiling = tiling._replace(vector=source.out.vector, column_major=True)
        if not source.is_gated:
            return tiling
        # A config's rows are those of both weights, whose sums lie side by side.
        tiling = tiling._replace(block_m=tiling.block_m // 2, rows=tiling.rows // 2)
        return tiling._replace(block_n=2 * tiling.block_n, widths=2 * tiling.widths)

    def _sizes(self) -> Sizes:
        outputs = self.problem.source.out.shape[2]
        return super()._sizes()._replace(m=Int(outputs, self._multiple(outputs)))

    def _weights(self, source: Matrix | Tiled) -> Weights:
        mixed = self.problem.source
        return Weights(source, self._sizes().m if mixed.is_gated else None, mixed.bits)

    def _words(self) -> Tiled:
        """TMA reads the weights as 16-bit words."""
        b, rows, depth = self.problem.source.b, self._tiling().rows, self.config.block_k
        if self.problem.source.bits == 4:
            return Tiled(make_descriptor(B, b, depth // PLANES, rows), False, False)
        if b.transposed.has_aligned_rows:
            return Tiled(make_descriptor(B, _in_words(b.transposed), rows, depth // 2), True, False)
        return Tiled(make_descriptor(B, _in_words(b), depth, rows // 2), False, False)

    def _groups(self, values: Any) -> GroupScales:
        group = self.problem.source.group
        if group is None:
            return GroupScales(None, None, None)
        return GroupScales(values, group, int(self.config.span(self.problem)))

    def _zeros(self) -> Matrix:
        zero = self.problem.source.zero
        if zero and self.problem.source.group:
            return self._matrix(ZERO, zero.transposed)
        return self._addend(ZERO, zero and zero.transposed)

    def _factors(self) -> tuple[Matrix, Matrix]:
        source = self.problem.source
        if source.scale is None or source.group:
            return ABSENT, ABSENT
        return self._by_half(SCALE, source.scale.transposed), ABSENT

    def _bias(self) -> Matrix:
        return self._by_half(BIAS, self.problem.bias)

    def _by_half(self, slot: int, vector: Operand | None) -> Matrix:
        """See a vector of a gate's two weights as a batch of two."""
        matrix, source = self._addend(slot, vector), self.problem.source
        if not (source.is_gated and vector and vector.strides[1]):
            return matrix
        return matrix._replace(batch=self._stride(vector.strides[1] * source.n // 2))

    def _epilogue(self) -> Epilogue:
        steps = self._scaling_steps() + self._norm_steps(FinishNorm)
        return Epilogue.of(steps + self._elementwise_steps(self._bias()), self.problem.out.dtype)

    def _factor_steps(self) -> list[Any]:
        early = [] if self.problem.source.is_gated else super()._factor_steps()
        steps = [step._replace(row_of=self._row_of()) for step in early]
        return steps + self._norm_steps(FinishNormEarly)

    def _norm_steps(self, kind: Any) -> list[Any]:
        squares = self.problem.source.squares
        if squares is None:
            return []
        return [kind(self._matrix(SQUARES, squares.transposed), Float(EPS), self.problem.k)]

    def _early_bias(self, bias: Matrix) -> RowVector | None:
        if self.problem.source.is_gated:
            return None
        return RowVector(bias, adds=True, row_of=self._row_of())

    def _cutting_steps(self) -> list[Any]:
        steps = [Cut(), InterleaveRows()] if self._row_of() else [Cut()]
        return [*steps, Pair(), *self._scaling_steps()] if self.problem.source.is_gated else steps

    def _elementwise_steps(self, addend: Matrix) -> list[Any]:
        source = self.problem.source
        steps: list[Any] = [LinearCombination(addend)] if addend.ptr else []
        if source.is_gated:
            found = activation_named(source.activation)
            steps.append(Gate(found.kernel if found else IDENTITY, keeps_sums=False))
        if source.residual:
            steps.append(LinearCombination(self._addend(RESIDUAL, self.problem.residual)))
        if source.next_norm:
            weighted, squares = (out.transposed for out in source.norm_outputs)
            outs = self._matrix(WEIGHTED, weighted), self._matrix(NEXT_SQUARES, squares)
            weight = self._addend(NEXT_NORM, source.next_norm.transposed)
            steps.append(PrepareNorm(weight, *outs, source.norm_adds_one))
        return steps

    def _store(self, tiling: Tiling) -> PointerStore:
        return PointerStore(self._out())

    def _row_of(self) -> Any:
        """A word of N-major int8 holds two rows, which the accumulator has eight apart."""
        is_interleaved = self.problem.source.bits == 8 and not self._words().k_major
        return INTERLEAVED_ROW if is_interleaved else None


def _in_words(operand: Operand) -> Operand:
    (_, rows, cols), pitch = operand.shape, operand.strides[1]
    return replace(operand, dtype="i16", shape=(1, rows, cols // 2), strides=(0, pitch // 2, 1))
