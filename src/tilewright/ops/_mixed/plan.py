"""The planner turns a product with quantised weights and a config into launches."""

from dataclasses import replace
from typing import Any

from tilewright._core.device import Device
from tilewright.ops._gemm.kernels.arguments import Matrix, Scales, Tiled
from tilewright.ops._gemm.plan import OUT, RESIDUAL, A, B, Planner, make_descriptor
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.kernels.arguments import PLANES, GroupScales, Weights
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

    def _adds_bias_itself(self) -> bool:
        return bool(self.config.family.is_specialised)

    def _pointer_args(self) -> dict[str, Any]:
        source = self.problem.source
        return {
            "weights": Weights(self._matrix(B, source.b.transposed), source.bits),
            "inputs": self._matrix(A, self.problem.b),
            "groups": self._groups(source.scale and self._matrix(SCALE, source.scale.transposed)),
            "zeros": self._zeros(),
            "sizes": self._sizes(),
            "scales": self._scales(),
            "epilogue": self._epilogue(),
            "exchange": self._exchange(),
            "slices": self._slices(),
            **self._blocks(),
            "GATHER": self.config.partials_at_once(self.device),
        }

    def _hopper_args(self) -> dict[str, Any]:
        source, config = self.problem.source, self.config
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
            "scales": self._scales(),
            "epilogue": self._epilogue(),
            "exchange": self._exchange(),
            "tiling": self._tiling()._replace(vector=source.out.vector, column_major=True),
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

    def _scales(self) -> Scales:
        source = self.problem.source
        if source.scale is None or source.group:
            return Scales()
        return Scales(self._addend(SCALE, source.scale.transposed))


def _in_words(operand: Operand) -> Operand:
    (_, rows, cols), pitch = operand.shape, operand.strides[1]
    return replace(operand, dtype="i16", shape=(1, rows, cols // 2), strides=(0, pitch // 2, 1))
