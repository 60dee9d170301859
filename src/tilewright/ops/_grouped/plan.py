"""The planner turns a grouped product and a config into launches."""

from dataclasses import replace
from typing import Any

from tilewright._core.launch import Descriptor, Int, Pointer
from tilewright._core.search.space import Table
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.kernels.arguments import Matrix, Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.steps import TmaStore
from tilewright.ops._gemm.plan import OUT, A, B, make_descriptor
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.scaled_plan import ScaledPlanner
from tilewright.ops._gemm.work import describe_work
from tilewright.ops._grouped.kernels.arguments import (
    CORNER_IN_MATRIX,
    CORNER_IN_WINDOW,
    Routing,
    ZeroEmpty,
    ZeroStrays,
)
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.space import most_tiles

# TABLE holds each group's end or, by rows in the contiguous layout, each row's group.
TABLE, STARTS, GATHER = range(OUT + 1, OUT + 4)
SCALE_A, SCALE_B = STARTS, GATHER  # which no problem with scales has


class GroupedPlanner(ScaledPlanner):
    problem: Grouped
    kernels = f"{__package__}.kernels" + ".{0}:grouped_{0}"
    first_scratch = GATHER + 1
    scale_slots = (SCALE_A, SCALE_B)

    def _place_inputs(self) -> None:
        if not self.problem.along_k:
            return super()._place_inputs()
        problem, config = self.problem, self.config
        a, b = (A, problem.a), (B, problem.b.transposed)
        self.a = self._pack_across(*a) if config.pack_a else a
        self.b = self._pack_across(*b) if config.pack_b else b

    def _pack_across(self, slot: int, operand: Operand) -> tuple[int, Operand]:
        slot, packed = self._pack(slot, operand.transposed)
        return slot, packed.transposed

    def programs(self) -> int:
        columns = Table.of(Config, [self.config]).columns
        resident = int(describe_work(columns, self.problem.typical, self.device).resident[0])
        return min(self._tile_count(), resident * self.device.sm_count)

    def pointer_args(self) -> dict[str, Any]:
        return {
            "a": self._matrix(*self.a),
            "b": self._matrix(self.b[0], self.b[1].transposed),
            "out": self._out(),
            "sizes": self._sizes(),
            "routing": self._routing(),
            "scales": self._scales(),
            "epilogue": self._epilogue(),
            **self._blocks(),
            "PRECISION": self._precision(),
        }

    def hopper_args(self) -> dict[str, Any]:
        tiling = self._tiling()
        return {
            "a": self._input(*self.a, tiling.rows),
            "bs": tuple(self._input(*self.b, width) for width in tiling.widths),
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "routing": self._routing(),
            "scales": self._scales(),
            "epilogue": self._hopper_epilogue(tiling),
            "tiling": tiling._replace(loaded_rows=tiling.rows),
        }

    def _factor_steps(self) -> list[Any]:
        steps, row_groups = super()._factor_steps(), self._routing().row_groups
        return [*steps, ZeroStrays(row_groups)] if row_groups else steps

    def _elementwise_steps(self, addend: Matrix) -> list[Any]:
        steps = super()._elementwise_steps(addend)
        return [ZeroEmpty(), *steps] if any(factor.ptr for factor in self._factors()) else steps

    def _store(self, tiling: Tiling) -> TmaStore:
        problem, box = self.problem, (tiling.rows, tiling.chunk)
        if problem.along_k:
            return TmaStore((make_descriptor(OUT, problem.out, *box),))
        if problem.alignment:
            return TmaStore((make_descriptor(OUT, problem.out, *box),), CORNER_IN_MATRIX)
        return TmaStore((_store_windows(OUT, problem.out, *box),), CORNER_IN_WINDOW)

    def _input(self, slot: int, operand: Operand, width: int) -> Tiled:
        if not self.problem.along_k:
            return self._tiled(slot, operand, width)
        descriptor = _load_windows(slot, operand.transposed, self.config.block_k, width)
        return Tiled(descriptor, k_major=False, batched=True)

    def _tile_count(self) -> int:
        return most_tiles(self.config, self.problem)

    def _sizes(self) -> Sizes:
        sizes = super()._sizes()
        # Along K its divisibility is of no use, and the number of tokens changes all the time.
        return sizes._replace(k=Int(self.problem.k)) if self.problem.along_k else sizes

    def _routing(self) -> Routing:
        problem = self.problem
        table, starts, gather = (Pointer(slot, "i32", 4) for slot in (TABLE, STARTS, GATHER))
        by_row_groups = problem.alignment is not None and not problem.along_k
        source = problem.a.transposed if problem.along_k and problem.gathered == "a" else None
        source = source or (problem.a if problem.gathered == "a" else problem.b)
        return Routing(
            problem.along_k,
            Int(problem.groups),
            ends=None if by_row_groups else table,
            starts=starts if problem.alignment and problem.along_k else None,
            row_groups=table if by_row_groups else None,
            gather=gather if problem.gathered else None,
            gathered=problem.gathered,
            gathered_rows=Int(source.shape[1]) if problem.gathered else None,
        )


def _load_windows(slot: int, operand: Operand, block_rows: int, block_cols: int) -> Descriptor:
    """The last windows end after the tensor, but no box does (see kernels/hopper.py)."""
    whole = make_descriptor(slot, operand, block_rows, block_cols)
    (_, rows, cols), pitch = whole.shape, whole.strides[1]
    return replace(whole, shape=(rows, min(block_rows, rows), cols), strides=(pitch, pitch, 1))


def _store_windows(slot: int, operand: Operand, block_rows: int, block_cols: int) -> Descriptor:
    """The first windows begin before the tensor, but no box does."""
    whole = make_descriptor(slot, operand, block_rows, block_cols)
    (_, rows, cols), pitch = whole.shape, whole.strides[1]
    shape, strides = (rows + 1, block_rows, cols), (pitch, pitch, 1)
    return Descriptor(slot, operand.dtype, shape, strides, whole.block, offset=-block_rows * pitch)
