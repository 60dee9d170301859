"""A `FusedPlanner` turns a fused product and a config into launches."""

from dataclasses import replace
from itertools import accumulate
from math import gcd
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._core.launch import Float, Function, Int, Launch, Plan, Pointer
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._fused.kernels.arguments import ROTATED_WEIGHTS, Finish, Norm, Part
from tilewright.ops._fused.problem import BIASES, HEAD_NORMS, INPUTS, WEIGHTS, Fused
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import POINTER
from tilewright.ops._gemm.kernels.arguments import ABSENT, Matrix, Tiling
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

    def _pointer_args(self) -> dict[str, Any]:
        problem, config, norm = self.problem, self.config, Norm()
        if self.fused.norm and not config.pack_a:
            norm = self._norm()
            if config.family.splits_k:
                slot = self._allocate("fp32", self.programs() * config.block_m)
                norm = norm._replace(partials=Pointer(slot, "fp32"))
        return {
            "a": self._matrix(*self.a),
            "bs": tuple(self._matrix(*weight) for weight in self._weights()),
            "outs": tuple(self._matrix(*out) for out in self._outs()),
            "kept": tuple(self._addend(*kept) for kept in self._kept()) or None,
            "parts": self._parts(),
            "norm": norm,
            "finish": self._finish(),
            "sizes": self._sizes(),
            "exchange": self._exchange(),  # last of the scratch, as the counters follow it
            "slices": self._slices(),
            **self._blocks(),
            "K_DIVIDES": problem.k % config.block_k == 0,
            "PRECISION": self._precision(),
            "GATHER": config.partials_at_once(self.device),
        }

    def _hopper_args(self) -> dict[str, Any]:
        tiling, weights = self._tiling(), self._weights()
        widths = (tiling.block_n // 2,) if self.fused.fusion.is_paired else tiling.widths
        chunk = (tiling.rows, tiling.chunk)
        bs = [tuple(self._tiled(slot, b.transposed, n) for n in widths) for slot, b in weights]
        return {
            "a": self._hopper_input(tiling),
            "bs": tuple(bs) if len(widths) == len(tiling.widths) else (bs[0] + bs[1],),
            "outs": tuple(make_descriptor(*out, *chunk) for out in self._outs()),
            "kept": tuple(make_descriptor(*kept, *chunk) for kept in self._kept()) or None,
            "parts": self._parts(),
            "finish": self._finish(),
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "exchange": self._exchange(),
            "tiling": tiling,
        }

    def _tiling(self) -> Tiling:
        has_bias = any(name in self.fused.operands for name in BIASES)
        tiling = super()._tiling()._replace(bias_first=has_bias)
        if half_head := self._head_size // 2:
            return tiling._replace(chunk=gcd(tiling.chunk, half_head))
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
        widths, norms = self.fused.widths, (*HEAD_NORMS, "")
        found = zip(BIASES, norms, accumulate(widths, initial=0), widths, strict=False)
        return tuple(
            Part(self._vector(bias), self._vector(norm), self._size(start), self._size(n))
            for bias, norm, start, n in found
        )

    def _norm(self) -> Norm:
        weight = self._vector("norm")
        return Norm(weight.ptr, weight.col, Float(EPS))

    def _finish(self) -> Finish:
        fused, fusion = self.fused, self.fused.fusion
        plain = f"{KERNELS}.combine:identity"
        activation, with_slope = Function(plain), Function(f"{plain}_with_slope")
        if found := activation_named(fused.activation):
            activation, with_slope = found.kernel, found.slope.kernel if found.slope else with_slope
        return Finish(
            fusion.combine,
            activation,
            with_slope,
            *self._tiles_statistics,
            eps=Float(EPS) if fused.head_norm0 else None,
            head_size=self._head_size,
            weights=len(fused.weights),
            is_paired=fusion.is_paired,
            keeps_sums=fusion.keeps_sums,
            reads_kept=fusion.reads_kept or self._head_size > 0,
            halves=tuple(half for _, half in fused.places),
        )

    def _rotary_pass(self) -> Launch:
        size = self.fused.head_size
        most_heads = power_of_two(max(self.fused.widths[:ROTATED_WEIGHTS]) // size)
        args = {
            "outs": tuple(self._matrix(*out) for out in self._outs()),
            "kept": tuple(self._matrix(*kept) for kept in self._kept()),
            "parts": self._parts(),
            "finish": self._finish()._replace(head_size=size),
            "BLOCK_HEADS": min(max(PASS_ELEMENTS // power_of_two(size), 1), most_heads),
            "BLOCK_HALF": power_of_two(size // 2),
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
            "BLOCK_M": block_m,
            "BLOCK_N": 2 * PASS_ELEMENTS // block_m,
        }
        kernel = f"{KERNELS}.passes:fused_statistics"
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
        args = {
            "products": tuple(self._matrix(EPS + 2 + i, sums) for i in range(len(fused.weights))),
            "outs": tuple(self._matrix(*out) for out in self._outs()[: fusion.derived]),
            "kept": tuple(self._addend(*kept) for kept in self._kept()) or None,
            "finish": self._finish()._replace(keeps_sums=False),
            "sizes": self._sizes()._replace(n=self._size(n)),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
        }
        grid = cdiv(m, config.block_m) * cdiv(n, config.block_n)
        return Plan((Launch(f"{KERNELS}.passes:fused_pointwise", grid, args, {"num_warps": 4}),))
