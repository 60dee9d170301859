"""The planner turns a product with quantised weights and a config into launches."""

from dataclasses import replace
from typing import Any

from tilewright._core.device import Device
from tilewright.ops._gemm.kernels.arguments import ABSENT, Matrix, Tiled, Tiling
from tilewright.ops._gemm.kernels.steps import Cut, PointerStore, RowVector
from tilewright.ops._gemm.plan import OUT, RESIDUAL, A, B, Planner, make_descriptor
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.kernels.arguments import (
    INTERLEAVED_ROW,
    PLANES,
    GroupScales,
    InterleaveRows,
    Weights,
)
from tilewright.ops._mixed.problem import Mixed, Swapped

SCALE, ZERO = OUT + 1, RESIDUAL  # which no such product has


class MixedPlanner(Planner):
    problem: Swapped
    config: MixedConfig
    kernels = f"{__package__}.kernels" + ".{0}:mixed_{0}"
    first_scratch = SCALE + 1
    input_slots = (B, A)

    def __init__(self, problem: Mixed, config: MixedConfig, device: Device) -> None:
        super().__init__(problem.swapped, config, device)

    def pointer_args(self) -> dict[str, Any]:
        source = self.problem.source
        return {
            "weights": Weights(self._matrix(B, source.b.transposed), source.bits),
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
        tiling = self._tiling()._replace(vector=source.out.vector, column_major=True)
        scale_tiles = zero_tiles = None
        if source.scale and source.group:
            rows = config.block_k // int(config.span(self.problem))
            scale_tiles = make_descriptor(SCALE, source.scale, rows, config.group_rows)
        if source.zero:
            rows = int(config.zero_rows(self.problem))
            zero_tiles = make_descriptor(ZERO, source.zero, rows, config.group_rows)
        return {
            "weights": Weights(self._words(), source.bits),
            "inputs": self._tiled(*self.b, config.block_n),
            "groups": self._groups(scale_tiles),
            "zeros": zero_tiles,
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "epilogue": self._hopper_epilogue(tiling),
            "exchange": self._exchange(),
            "tiling": tiling,
        }

    def _words(self) -> Tiled:
        """TMA reads the weights as 16-bit words."""
        b, rows, depth = self.problem.source.b, self.config.group_rows, self.config.block_k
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
        return self._addend(SCALE, source.scale.transposed), ABSENT

    def _factor_steps(self) -> list[Any]:
        return [step._replace(row_of=self._row_of()) for step in super()._factor_steps()]

    def _early_bias(self, bias: Matrix) -> RowVector:
        return RowVector(bias, adds=True, row_of=self._row_of())

    def _cutting_steps(self) -> list[Any]:
        return [Cut(), InterleaveRows()] if self._row_of() else [Cut()]

    def _store(self, tiling: Tiling) -> PointerStore:
        return PointerStore(self._out())

    def _row_of(self) -> Any:
        """A word of N-major int8 holds two rows, which the accumulator has eight apart."""
        is_interleaved = self.problem.source.bits == 8 and not self._words().k_major
        return INTERLEAVED_ROW if is_interleaved else None


def _in_words(operand: Operand) -> Operand:
    (_, rows, cols), pitch = operand.shape, operand.strides[1]
    return replace(operand, dtype="i16", shape=(1, rows, cols // 2), strides=(0, pitch // 2, 1))
