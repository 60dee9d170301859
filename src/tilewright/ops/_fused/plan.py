"""A `FusedPlanner` turns a fused product and a config into launches."""

from dataclasses import replace
from itertools import accumulate
from math import gcd
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._core.launch import Float, Int, Launch, Plan, Pointer
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._fused.kernels.arguments import ROTATED_WEIGHTS, Norm, Pairs, Part
from tilewright.ops._fused.kernels.steps import (
    AddPartsBias,
    HeadNorm,
    LoadTiles,
    Rotate,
    RotateNeighbours,
    RowStatistics,
    StartFromPartsBias,
    TmaLoadTiles,
    TmaStoreParts,
    TmaStoreValues,
)
from tilewright.ops._fused.problem import BIASES, HEAD_NORMS, INPUTS, WEIGHTS, Fused
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import POINTER
from tilewright.ops._gemm.kernels.arguments import ABSENT, Matrix, Tiling
from tilewright.ops._gemm.kernels.steps import Cut, Epilogue, Pair
from tilewright.ops._gemm.plan import Planner, make_descriptor
from tilewright.ops._gemm.problem import Operand

# The slots: the inputs, up to three outputs, and the norm's epsilon.
X, FIRST_OUT = 0, len(INPUTS)
EPS = FIRST_OUT + 3

KERNELS = f"{__package__}.kernels"
SWIZZLE_BYTES = 128
PASS_ELEMENTS = 2048  # that a program of a pass reads at a time
MAX_NORM_BLOCK = 8192


class FusedPlanner(Planner):
    """Its `problem` is the dense product, which has the same tiles."""

    kernels = KERNELS + ".{0}:fused_{0}"
    first_scratch = EPS + 1

    def __init__(self, fused: Fused, config: Config, device: Device) -> None:
        self.fused, self._tiles_statistics = fused, (ABSENT, ABSENT)
        super().__init__(fused.product, config, device)

    def _place_inputs(self) -> None:
        self.a = (X, self.fused.a)
        if self.config.pack_a:
            normed = Operand.dense(self.fused.a.dtype, self.fused.a.shape)
            self.a = (self._allocate(normed.dtype, normed.span), normed)
            self.launches.append(self._norm_pass(self._matrix(*self.a)))
        if self.fused.fusion.has_statistics:
            shape = (1, self.problem.m, cdiv(self.problem.n, self.config.block_n))
            each = Operand.dense("fp32", shape, column_major=True)
            first, second = (self._matrix(self._allocate("fp32", each.span), each) for _ in "12")
            self._tiles_statistics = first, second

    def plan(self) -> Plan:
        plan = super().plan()
        if self.config.pack_b:
            return replace(plan, launches=(*plan.launches, self._rotary_pass()))
        if not self.fused.fusion.has_statistics:
            return plan
        tiles = cdiv(self.problem.n, self.config.block_n)
        merge = self._statistics_pass(*self._tiles_statistics, tiles, block_m=16)
        return replace(plan, launches=(*plan.launches, merge))

    def pointer_args(self) -> dict[str, Any]:
        problem, config, norm = self.problem, self.config, Norm()
        if self.fused.norm and not config.pack_a:
            norm = self._norm()
            if tiles := self._partial_tiles():
                slot = self._allocate("fp32", tiles * config.block_m)
                norm = norm._replace(partials=Pointer(slot, "fp32"))
        return {
            "a": self._matrix(*self.a),
            "bs": tuple(self._matrix(*weight) for weight in self._weights()),
            "outs": tuple(self._matrix(*out) for out in self._outs()),
            "halves": self._halves(),
            "parts": self._parts(),
            "norm": norm,
            "sizes": self._sizes(),
            "epilogue": self._epilogue(),
            "exchange": self._exchange(),  # last of the scratch, as the counters follow it
            "slices": self._slices(),
            "WEIGHTS": len(self.fused.weights),
            **self._blocks(),
            "K_DIVIDES": problem.k % config.block_k == 0,
            "PRECISION": self._precision(),
            "GATHER": config.partials_at_once(self.device),
        }

    def hopper_args(self) -> dict[str, Any]:
        tiling, weights = self._tiling(), self._weights()
        widths = (tiling.block_n // 2,) if self.fused.fusion.is_paired else tiling.widths
        bs = [tuple(self._tiled(slot, b.transposed, n) for n in widths) for slot, b in weights]
        return {
            "a": self._hopper_input(tiling),
            "bs": tuple(bs) if len(widths) == len(tiling.widths) else (bs[0] + bs[1],),
            "parts": self._parts(),
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "epilogue": self._hopper_epilogue(tiling),
            "exchange": self._exchange(),
            "tiling": tiling,
        }

    def _tiling(self) -> Tiling:
        tiling = super()._tiling()
        if self._head_size:
            return tiling._replace(chunk=gcd(tiling.chunk, self.fused.rotary_run))
        if not self.fused.fusion.is_paired:
            return tiling
        # Deeper tiles lie in shared memory by slabs of K, so two of them do not make one.
        half, are_one = tiling.block_n // 2, 2 * tiling.block_k <= SWIZZLE_BYTES
        widths = tiling.widths if are_one else (half, half)
        return tiling._replace(widths=widths, chunk=min(tiling.chunk, half))

    def _weights(self) -> list[tuple[int, Operand]]:
        return list(enumerate(self.fused.weights, INPUTS.index(WEIGHTS[0])))

    def _outs(self) -> list[tuple[int, Operand]]:
        """There is one for each value, so an output that holds two comes twice."""
        return [(FIRST_OUT + index, self.fused.outputs[index]) for index, _ in self.fused.places]

    def _kept(self) -> list[tuple[int, Operand]]:
        return [(INPUTS.index(name), operand) for name, operand in self.fused.kept.items()]

    @property
    def _head_size(self) -> int:
        """It is 0 unless the product's own kernel rotates the heads."""
        return 0 if self.config.pack_b else self.fused.head_size

    def _vector(self, name: str) -> Matrix:
        operand = self.fused.operands.get(name)
        return self._matrix(INPUTS.index(name), operand)._replace(row=None) if operand else ABSENT

    def _size(self, value: int) -> Int:
        return Int(value, self._multiple(value))

    def _parts(self) -> tuple[Part, ...]:
        widths, is_paired = self.fused.widths, self.fused.fusion.is_paired
        starts = accumulate(widths[:-1], initial=0)
        return tuple(
            Part(self._size(start), self._size(n), half=index if is_paired else None)
            for index, (start, n) in enumerate(zip(starts, widths, strict=True))
        )

    def _halves(self) -> tuple[int, ...]:
        return tuple(half for _, half in self.fused.places)

    def _norm(self) -> Norm:
        weight = self._vector("norm")
        return Norm(weight.ptr, weight.col, Float(EPS), adds_one=self.fused.norm_adds_one)

    def _epilogue(self) -> Epilogue:
        steps: list[Any] = [AddPartsBias(*biased) for biased in self._biases()]
        if self.fused.fusion.reads_kept:
            steps += self._loading_steps()
        steps += self._gate_steps() + self._statistics_steps()
        return Epilogue.of(steps, self.fused.a.dtype)

    def _hopper_epilogue(self, tiling: Tiling) -> Epilogue:
        steps: list[Any] = [StartFromPartsBias(*biased) for biased in self._biases()]
        steps.append(Cut())
        if self.fused.fusion.reads_kept or self._head_size:
            sources = (make_descriptor(*kept, tiling.rows, tiling.chunk) for kept in self._kept())
            steps.append(TmaLoadTiles(tuple(sources), period=self._head_size))
        steps += self._rotary_steps() + self._gate_steps()
        steps += [self._store(tiling), *self._statistics_steps()]
        return Epilogue.of(steps, self.fused.a.dtype)

    def _biases(self) -> list[tuple[Matrix, Part]]:
        pairs = zip(map(self._vector, BIASES), self._parts(), strict=False)
        return [(bias, part) for bias, part in pairs if bias.ptr]

    def _loading_steps(self) -> list[Any]:
        sources = tuple(self._addend(*kept) for kept in self._kept())
        return [LoadTiles(sources)] if sources else []

    def _gate_steps(self) -> list[Any]:
        fusion = self.fused.fusion
        steps = fusion.steps(self.fused.activation, fusion.keeps_sums)
        return [Pair(), *steps] if fusion.is_paired else steps

    def _rotary_steps(self) -> list[Any]:
        if not self._head_size:
            return []
        k_part = self._parts()[ROTATED_WEIGHTS - 1]
        kind = RotateNeighbours if self.fused.interleaved else Rotate
        steps: list[Any] = [kind(k_part, self._head_size, self.fused.rotary_size)]
        if self.fused.head_norm0:
            weights = tuple(map(self._vector, HEAD_NORMS))
            norm = HeadNorm(weights, k_part, Float(EPS), self._head_size, self.fused.norm_adds_one)
            steps.insert(0, norm)
        return steps

    def _statistics_steps(self) -> list[Any]:
        if not self.fused.fusion.has_statistics:
            return []
        return [RowStatistics(*self._tiles_statistics, self.config.block_n, self.fused.cap)]

    def _store(self, tiling: Tiling) -> Any:
        outs = tuple(make_descriptor(*out, tiling.rows, tiling.chunk) for out in self._outs())
        if self.fused.fusion.is_paired or len(self.fused.weights) == 1:
            return TmaStoreValues(outs, self._halves())
        return TmaStoreParts(outs, self._parts())

    def _rotary_pass(self) -> Launch:
        size, rotated = self.fused.head_size, self.fused.rotary_size
        most_heads = power_of_two(max(self.fused.widths[:ROTATED_WEIGHTS]) // size)
        args = {
            "outs": tuple(self._matrix(*out) for out in self._outs()),
            "tables": tuple(self._matrix(*kept) for kept in self._kept()),
            "parts": self._parts(),
            "norms": tuple(map(self._vector, HEAD_NORMS)),
            "eps": Float(EPS),
            "pairs": Pairs(rotated // 2, power_of_two(rotated // 2), self.fused.interleaved),
            "ADDS_ONE": self.fused.norm_adds_one,
            "HEAD_SIZE": size,
            "BLOCK_HEADS": min(max(PASS_ELEMENTS // power_of_two(size), 1), most_heads),
            "BLOCK_REST": power_of_two(size - rotated) if size > rotated else 0,
        }
        return Launch(f"{KERNELS}.rotary:fused_rotary", self.problem.m, args, {"num_warps": 4})

    def _norm_pass(self, out: Matrix) -> Launch:
        block = min(power_of_two(self.problem.k), MAX_NORM_BLOCK)
        args = {
            "a": self._matrix(X, self.fused.a),
            "out": out,
            "norm": self._norm(),
            "k": self._size(self.problem.k),
            "BLOCK": block,
        }
        options = {"num_warps": 8 if block > PASS_ELEMENTS else 4}
        return Launch(f"{KERNELS}.passes:fused_norm", self.problem.m, args, options)

    def _statistics_pass(self, maxima: Matrix, totals: Matrix, n: int, block_m: int) -> Launch:
        m, column = self.problem.m, Operand.dense("fp32", (1, self.problem.m, 1))
        args = {
            "maxima": maxima,
            "totals": totals,
            "out_maxima": self._matrix(FIRST_OUT + 1, column),
            "out_totals": self._matrix(FIRST_OUT + 2, column),
            "m": Int(m),
            "n": Int(n, self._multiple(n) if block_m == 1 else 1),
            "CAP": None if totals.ptr else self.fused.cap,
            "BLOCK_M": block_m,
            "BLOCK_N": 2 * PASS_ELEMENTS // block_m,
        }
        kernel = f"{KERNELS}.statistics:fused_statistics"
        return Launch(kernel, cdiv(m, block_m), args, {"num_warps": 4})


class PassPlanner(FusedPlanner):
    """It plans the passes around PyTorch's products. The normalised input and the sums follow the
    caller's values.
    """

    def __init__(self, fused: Fused, device: Device) -> None:
        block_n = min(power_of_two(fused.widths[0]), PASS_ELEMENTS // 2)
        super().__init__(fused, Config(POINTER, PASS_ELEMENTS // block_n, block_n, 1, 4, 1), device)

    def _place_inputs(self) -> None:
        self.a = (X, self.fused.a)

    def before(self) -> Plan:
        normed = self._matrix(EPS + 1, Operand.dense(self.fused.a.dtype, self.fused.a.shape))
        return Plan((self._norm_pass(normed),) if self.fused.norm else ())

    def after(self) -> Plan:
        fused, fusion, config = self.fused, self.fused.fusion, self.config
        m, n = self.problem.m, fused.widths[0]
        if fusion.has_statistics:
            logits = self._matrix(*self._outs()[0])
            return Plan((self._statistics_pass(logits, ABSENT, n, block_m=1),))
        if fusion.rotates:
            return Plan((self._rotary_pass(),))
        if not fusion.derived:
            return Plan(())
        pitch = fused.outputs[-1].strides[1] if fusion.keeps_sums else n
        sums = Operand.of(fused.a.dtype, (1, m, n), (0, pitch, 1))
        # Any sums that are kept are in their outputs already.
        steps = [*self._loading_steps(), *fusion.steps(fused.activation, keeps_sums=False)]
        args = {
            "products": tuple(self._matrix(EPS + 2 + i, sums) for i in range(len(fused.weights))),
            "outs": tuple(self._matrix(*out) for out in self._outs()[: fusion.derived]),
            "halves": self._halves(),
            "sizes": self._sizes()._replace(n=self._size(n)),
            "epilogue": Epilogue.of(steps, fused.a.dtype),
            "WEIGHTS": len(fused.weights),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
        }
        grid = cdiv(m, config.block_m) * cdiv(n, config.block_n)
        return Plan((Launch(f"{KERNELS}.passes:fused_pointwise", grid, args, {"num_warps": 4}),))
