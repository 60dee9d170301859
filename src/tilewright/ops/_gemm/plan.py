"""A `Planner` turns a problem and a config into launches."""

from dataclasses import replace
from math import gcd
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._core.launch import (
    Descriptor,
    Float,
    Int,
    Launch,
    Plan,
    Pointer,
    Scratch,
)
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import Family
from tilewright.ops._gemm.kernels.arguments import (
    ABSENT,
    Divisor,
    Exchange,
    Matrix,
    Scales,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.steps import (
    Activate,
    ColumnVector,
    Cut,
    Epilogue,
    LinearCombination,
    PointerStore,
    RowVector,
    Scale,
    StartFromBias,
    TmaStore,
)
from tilewright.ops._gemm.problem import Matmul, Operand

# The slots, in the order in which every candidate takes its arguments.
A, B, BIAS, RESIDUAL, OUT, ALPHA, BETA, FIRST_SCRATCH = range(8)

KERNELS = f"{__package__}.kernels"
CACHE_LINE_BYTES = 128


class Planner:
    """It holds both inputs as [batch, M or N, K], so that one piece of code serves either.

    A family names its module in `kernels`, and asks for that kernel's arguments. Other ops change
    `kernels`, or some of those methods.
    """

    kernels = KERNELS + ".{0}:matmul_{0}"
    first_scratch = FIRST_SCRATCH
    input_slots = (A, B)

    def __init__(self, problem: Matmul, config: Config, device: Device) -> None:
        self.problem, self.config, self.device = problem, config, device
        self.launches: list[Launch] = []
        self.scratch: list[Scratch] = []
        self._place_inputs()

    def _place_inputs(self) -> None:
        problem, config = self.problem, self.config
        a, b = zip(self.input_slots, (problem.a, problem.b.transposed), strict=True)
        self.a = self._pack(*a) if config.pack_a else a
        self.b = self._pack(*b) if config.pack_b else b

    def plan(self) -> Plan:
        config = self.config
        options = config.family.options(config, self.device)
        if self.problem.batch_invariant:  # or each kernel's epilogue might fuse other multiply-adds
            options |= {"enable_fp_fusion": False}
        kernel = self.kernels.format(config.family.kernel)
        args = config.family.arguments(self)
        launches = (*self.launches, Launch(kernel, self.programs(), args, options))
        return Plan(launches, tuple(self.scratch), uses_counters=self._partial_tiles() > 0)

    def programs(self) -> int:
        return int(self.config.programs(self.problem, self.device))

    def pointer_args(self) -> dict[str, Any]:
        problem, config = self.problem, self.config
        return {
            "a": self._matrix(*self.a),
            "b": self._matrix(self.b[0], self.b[1].transposed),
            "out": self._out(),
            "sizes": self._sizes(),
            "scales": self._scales(),
            "epilogue": self._epilogue(),
            "exchange": self._exchange(),
            "slices": self._slices(),
            **self._blocks(),
            "K_DIVIDES": problem.k % config.block_k == 0,
            "PRECISION": self._precision(),
            "GATHER": config.partials_at_once(self.device),
            "IN_TURN": False,
        }

    def tma_args(self) -> dict[str, Any]:
        config = self.config
        out = self._out_descriptor(config.block_m, config.block_n // 2)
        return {
            "a": self._tiled(*self.a, config.block_m),
            "b": self._tiled(*self.b, config.block_n),
            "out": out,
            "unaligned_out": ABSENT if out else self._out(),
            "sizes": self._sizes(),
            "scales": self._scales(),
            "epilogue": self._epilogue(),
            **self._blocks(),
        }

    def hopper_args(self) -> dict[str, Any]:
        tiling = self._tiling()
        return {
            "a": self._hopper_input(tiling),
            "bs": tuple(map(self._hopper_b, tiling.widths)),
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "scales": self._scales(),
            "epilogue": self._hopper_epilogue(tiling),
            "exchange": self._exchange(),
            "tiling": tiling,
        }

    def _hopper_input(self, tiling: Tiling) -> Tiled:
        a = self._tiled(*self.a, tiling.rows)
        if tiling.loaded_rows < tiling.rows:
            a = a._replace(descriptor=replace(a.descriptor, rows=tiling.loaded_rows))
        return a

    def _hopper_b(self, width: int) -> Tiled:
        return self._tiled(*self.b, width)

    def _tiling(self) -> Tiling:
        problem, config = self.problem, self.config
        return Tiling(
            config.block_m,
            config.block_n,
            config.block_k,
            rows=config.group_rows,
            loaded_rows=config.loaded_rows(problem),
            widths=config.widths,
            groups=config.groups,
            stages=config.stages,
            chunk=config.chunk(problem),
            buffers=config.store_buffers(problem),
            vector=problem.out.vector,
            column_major=False,
            slide=bool(config.slide),
        )

    def _scales(self) -> Scales:
        """Give the scales that the main loop applies."""
        return Scales()

    def _factors(self) -> tuple[Matrix, Matrix]:
        """Give the scales that hold for all of K: those of the rows, and those of the columns."""
        return ABSENT, ABSENT

    def _slices(self) -> Divisor:
        return make_divisor(self.config.split if self._partial_tiles() else None)

    def _precision(self) -> str:
        if not self.problem.tf32:
            return "ieee"
        return "tf32" if self.device.is_amd or self.device.interpreted else "tf32_rounded"

    def _blocks(self) -> dict[str, int]:
        config = self.config
        return {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}

    def _tile_count(self) -> int:
        return int(self.config.tiles(self.problem))

    def _sizes(self) -> Sizes:
        problem, config = self.problem, self.config
        rows, cols = config.grid(problem)
        rows //= config.cluster
        group_m = min(cdiv(config.group_m, config.cluster), rows)
        # What M is a multiple of matters only to vectors along M; hiding it saves compilations.
        m_is_inner = any(o.strides[1] == 1 for o in (self.a[1], problem.out))
        return Sizes(
            Int(problem.m, self._multiple(problem.m) if m_is_inner else 1),
            Int(problem.n, self._multiple(problem.n)),
            Int(problem.k, self._multiple(problem.k)),
            tiles=Int(self._tile_count()),
            whole_groups=Int(rows // group_m),
            matrix_tiles=make_divisor(rows * cols if problem.batch > 1 else None),
            group_tiles=make_divisor(group_m * cols),
            group_m=make_divisor(group_m),
            last_group_m=make_divisor(rows % group_m or group_m),
        )

    def _schedule(self) -> Schedule:
        problem, config, device = self.problem, self.config, self.device
        waves, rest = divmod(self._tile_count() - 1, device.sm_count)
        whole = Schedule(Int(waves), make_divisor(rest + 1))
        family: Family = config.family
        return family.schedule(whole, config, problem, device)

    def _epilogue(self) -> Epilogue:
        """List the steps for a kernel that stores by itself."""
        steps = self._scaling_steps() + self._elementwise_steps(self._bias())
        return Epilogue.of(steps, self.problem.out.dtype)

    def _scaling_steps(self) -> list[Any]:
        return [Scale(factor) for factor in self._factors() if factor.ptr]

    def _hopper_epilogue(self, tiling: Tiling) -> Epilogue:
        bias, steps = self._bias(), self._factor_steps()
        if bias.ptr and (early := self._early_bias(bias)):
            bias, steps = ABSENT, [*steps, early]
        steps += [*self._cutting_steps(), *self._elementwise_steps(bias), self._store(tiling)]
        return Epilogue.of(steps, self.problem.out.dtype)

    def _factor_steps(self) -> list[Any]:
        of_rows, of_columns = self._factors()
        steps: list[Any] = [RowVector(of_rows, adds=False)] if of_rows.ptr else []
        if of_columns.ptr:
            steps.append(ColumnVector(of_columns, adds=False))
        return steps

    def _early_bias(self, bias: Matrix) -> Any:
        """Give a step that loads the bias before the main loop, if there is one that suits."""
        problem = self.problem
        is_plain_row = bias.row is None and not (problem.has_alpha or problem.has_beta)
        # Tensor cores round each addition to a large sum, and the other kernels add a bias last.
        may_lead = problem.out.item_bytes == 2 and not problem.batch_invariant
        return StartFromBias(bias) if is_plain_row and may_lead else None

    def _cutting_steps(self) -> list[Any]:
        return [Cut()]

    def _elementwise_steps(self, addend: Matrix) -> list[Any]:
        problem = self.problem
        steps: list[Any] = []
        if addend.ptr or problem.has_alpha:
            alpha = Float(ALPHA) if problem.has_alpha else None
            beta = Float(BETA) if problem.has_beta else None
            steps.append(LinearCombination(addend, alpha, beta))
        last: list[Any] = [LinearCombination(self._residual())] if problem.residual else []
        if found := activation_named(problem.activation):
            (last if found.is_last else steps).append(Activate(found.kernel))
        return steps + last

    def _store(self, tiling: Tiling) -> Any:
        out = self._out_descriptor(tiling.rows, tiling.chunk)
        if out is None:
            return PointerStore(self._out())
        rest = tiling.block_n % tiling.chunk
        return TmaStore((out, replace(out, rows=rest)) if rest else (out,))

    def _bias(self) -> Matrix:
        return self._addend(BIAS, self.problem.bias)

    def _out(self) -> Matrix:
        return self._matrix(OUT, self.problem.out)

    def _residual(self) -> Matrix:
        return self._addend(RESIDUAL, self.problem.residual)

    def _exchange(self) -> Exchange:
        elements = self._partial_tiles() * self._partial_elements()
        if not elements:
            return Exchange()
        sums = "i32" if self.problem.a.dtype == "i8" else "fp32"
        slot = self._allocate(sums, elements)
        return Exchange(Pointer(slot, sums), Pointer(slot + 1, "i32"))

    def _partial_tiles(self) -> int:
        return int(self.config.family.partial_tiles(self.config, self.problem, self.device))

    def _partial_elements(self) -> int:
        return int(self.config.block_m * self.config.block_n)

    def _allocate(self, dtype: str, elements: int) -> int:
        self.scratch.append(Scratch(dtype, elements))
        return self.first_scratch + len(self.scratch) - 1

    def _multiple(self, value: int) -> int:
        """Eight 16-bit elements make the widest access, or sixteen 8-bit ones."""
        return gcd(value, 16 if self.problem.has_bytes else 8)

    def _stride(self, value: int) -> Int | int:
        return 1 if value == 1 else Int(value, self._multiple(value), self.problem.needs_wide_index)

    def _matrix(self, slot: int, operand: Operand) -> Matrix:
        batch, row, col = operand.strides
        return Matrix(
            Pointer(slot, operand.dtype, gcd(operand.misalignment_bytes, VECTOR_BYTES)),
            self._stride(batch) if batch else None,
            self._stride(row),
            self._stride(col),
        )

    def _addend(self, slot: int, operand: Operand | None) -> Matrix:
        if operand is None:
            return ABSENT
        matrix, (_, row, col) = self._matrix(slot, operand), operand.strides
        return matrix._replace(row=matrix.row if row else None, col=matrix.col if col else None)

    def _tiled(self, slot: int, operand: Operand, width: int) -> Tiled:
        k_major, depth = operand.has_aligned_rows, self.config.block_k
        if k_major:
            descriptor = make_descriptor(slot, operand, width, depth)
        else:
            descriptor = make_descriptor(slot, operand.transposed, depth, width)
        descriptor = replace(descriptor, round_to_tf32=self.problem.tf32)
        return Tiled(descriptor, k_major, batched=operand.strides[0] != 0)

    def _out_descriptor(self, rows: int, cols: int) -> Descriptor | None:
        if not self.config.stores_by_tma(self.problem):
            return None
        return make_descriptor(OUT, self.problem.out, rows, cols)

    def _pack(self, slot: int, source: Operand) -> tuple[int, Operand]:
        batch, height, width = source.shape
        batch = batch if source.strides[0] else 1
        long_rows = width > 256
        unit = (CACHE_LINE_BYTES if long_rows else VECTOR_BYTES) // source.item_bytes
        pitch = cdiv(width, unit) * unit
        between = height * pitch if batch > 1 else 0
        packed = Operand(source.dtype, source.shape, (between, pitch, 1))
        packed_slot = self._allocate(source.dtype, batch * height * pitch)
        rows, cols = (8, 512) if source.strides[2] == 1 and long_rows else (64, 64)
        args = {
            "source": self._matrix(slot, source),
            "packed": self._matrix(packed_slot, packed),
            "height": Int(height, self._multiple(height)),
            "width": Int(width, self._multiple(width)),
            "BLOCK_ROWS": rows,
            "BLOCK_COLS": cols,
        }
        grid = batch * cdiv(height, rows) * cdiv(width, cols)
        self.launches.append(Launch(f"{KERNELS}.pack:matmul_pack", grid, args, {"num_warps": 4}))
        return packed_slot, packed


def make_divisor(value: int | None) -> Divisor:
    if value is None:
        return Divisor(None, None, None)
    shift = 30 + (value - 1).bit_length()
    return Divisor(Int(value), Int(cdiv(1 << shift, value)), Int(shift))


def make_descriptor(slot: int, operand: Operand, block_rows: int, block_cols: int) -> Descriptor:
    (batch, rows, cols), (between, pitch, _) = operand.shape, operand.strides
    # An axis that is one long still needs an aligned stride.
    pitch = pitch or cdiv(cols, VECTOR_BYTES) * VECTOR_BYTES
    shape, strides = (batch if between else 1, rows, cols), (between or pitch, pitch, 1)
    return Descriptor(slot, operand.dtype, shape, strides, (1, block_rows, block_cols))
