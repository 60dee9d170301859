"""The planners turn a weights' gradient and a config into launches."""

from dataclasses import replace
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.device import Device
from tilewright._core.launch import Int, Launch, Plan, Pointer
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._conv.depthwise_plan import SlidingPlanner
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.plan import KERNELS, ConvPlanner, axis_of
from tilewright.ops._conv.problem import Images, dense_strides
from tilewright.ops._conv.weight_gradient.config import WeightConfig
from tilewright.ops._conv.weight_gradient.problem import ByPixel, WeightGradient
from tilewright.ops._gemm.families import ByKernel
from tilewright.ops._gemm.kernels.arguments import Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.steps import Cut, Epilogue, PointerStore, TmaStore
from tilewright.ops._gemm.plan import OUT, A, B, Planner, make_descriptor, make_divisor
from tilewright.ops._gemm.problem import Operand

PASS_ELEMENTS, PASS_FILTERS, PASS_SLICES = 4096, 32, 64  # of one program, at a time


class WeightPlanner(ConvPlanner):
    """The slots of a product's two inputs hold `x` and the gradient."""

    problem: ByPixel
    kernels = KERNELS + ".weight_{0}:conv_weight_{0}"

    def _place_inputs(self) -> None:
        source, config = self.problem.source, self.config
        self.conv, self.x_slot, self.grad_slot, self.grad = source, A, B, source.out
        if config.pack_a and (copies := packing(source)).x:
            self.conv, self.x_slot = copies.conv, self._copy(A, source.x, copies.x, copies.margin)
        if config.pack_b and source.out_copy:
            self.grad, self.grad_slot = (
                source.out_copy,
                self._copy(B, source.out, source.out_copy, 0),
            )
        self.a = (self.x_slot, self.problem.a)

    def pointer_args(self) -> dict[str, Any]:
        conv = self.conv
        return {
            "x": self._grid(self.x_slot, conv.x),
            "grad": self._by_pixel(self.grad_slot, self.grad),
            "out": self._grid(OUT, conv.weight),
            "axes": tuple(map(axis_of, conv.moving_walks)),
            "groups": self._groups(),
            "channel_runs": make_divisor(conv.group_channels // self._channel_run()),
            "sizes": self._sizes(),
            **self._pointer_options(),
        }

    def hopper_args(self) -> dict[str, Any]:
        tiling, grad = self._tiling(), self.grad.as_matrix
        assert grad is not None
        bs = (make_descriptor(self.grad_slot, grad, tiling.block_k, n) for n in tiling.widths)
        return {
            "a": Tiled(self._im2col(tiling.block_k, tiling.rows), False, True),
            "bs": tuple(Tiled(b, False, False) for b in bs),
            "sizes": self._sizes(),
            "schedule": self._schedule(),
            "epilogue": Epilogue.of([Cut(), self._store(tiling)], self.problem.out.dtype),
            "exchange": self._exchange(),
            "tiling": tiling,
            "axes": tuple(map(axis_of, self.conv.moving_walks)),
            "groups": self._groups(),
            "tap_rows": make_divisor(self.problem.source.padded_channels),
            "slices": self._batch_slices(),
        }

    def _batch_slices(self) -> Any:
        return make_divisor(None)

    def _sizes(self) -> Sizes:
        m = int(self.config.sides(self.problem)[0])
        return Planner._sizes(self)._replace(m=Int(m, self._multiple(m)))

    def _tiling(self) -> Tiling:
        vector = self._multiple(self.problem.m)
        return Planner._tiling(self)._replace(vector=vector, column_major=True)

    def _store(self, tiling: Tiling) -> Any:
        return PointerStore(self._matrix(OUT, self.problem.out))

    def _sum_slices(self, slot: int, slices: int, pitch: int, first: Images) -> Launch:
        """Add up partial sums that lie `pitch` apart, each like the `first`."""
        conv, problem = self.problem.source, self.problem.source.product
        block_s = min(power_of_two(slices), PASS_SLICES)
        block_m = min(PASS_ELEMENTS // PASS_FILTERS // block_s, PASS_FILTERS)
        run = self._multiple(conv.group_channels)
        args = {
            "partials": self._grid(slot, first),
            "out": self._grid(OUT, conv.weight),
            "axes": tuple(map(axis_of, conv.moving_walks)),
            "channel_runs": make_divisor(conv.group_channels // run),
            "slices": Int(slices),
            "pitch": self._stride(pitch),
            "m": Int(problem.m, self._multiple(problem.m)),
            "n": Int(problem.n, self._multiple(problem.n)),
            "BLOCK_S": block_s,
            "BLOCK_M": block_m,
            "BLOCK_N": PASS_FILTERS,
            "RUN": run,
        }
        grid = cdiv(problem.m, block_m) * cdiv(problem.n, PASS_FILTERS)
        return Launch(f"{KERNELS}.sum_slices:conv_sum_slices", grid, args, {"num_warps": 4})


class SlicedPlanner(WeightPlanner):
    """Plans the slices as a batch of products, whose outputs are the partial sums."""

    def __init__(self, problem: ByPixel, config: WeightConfig, device: Device) -> None:
        rows, pitch = int(config.sides(problem)[0]), cdiv(problem.n, 8) * 8
        partials = Operand.dense("fp32", (config.split, rows, pitch))
        super().__init__(replace(problem, out=partials), config._replace(split=1), device)
        self._partials_slot = self._allocate("fp32", partials.span)

    def plan(self) -> Plan:
        plan, conv, (slices, rows, n) = super().plan(), self.problem.source, self.problem.out.shape
        packed, tap = packing(conv), conv.padded_channels * n
        # A stem's taps along a line have become channels of its copy.
        steps = [tap * step for step in dense_strides(packed.conv.weight.shape, False)[2:]]
        if conv.folds and packed.x:
            steps[-1] = packed.x.shape[1] * n
        first = Images.of("fp32", conv.weight.shape, (1, n, *steps))
        summing = self._sum_slices(self._partials_slot, slices, rows * n, first)
        return replace(plan, launches=(*plan.launches, summing))

    def _batch_slices(self) -> Any:
        return make_divisor(self.problem.batch)

    def _tiling(self) -> Tiling:
        return Planner._tiling(self)

    def _store(self, tiling: Tiling) -> Any:
        out = make_descriptor(self._partials_slot, self.problem.out, tiling.rows, tiling.chunk)
        return TmaStore((out,))


class SlidingWeightPlanner(WeightPlanner, SlidingPlanner):
    """Each strip of each band has a slice of the partial sums: [taps, filters]."""

    def sliding_args(self) -> dict[str, Any]:
        threads = int(self.config.strips(self.conv))
        self._partials_slot = self._allocate("fp32", self.config.split * threads * self.conv.taps)
        return {
            "x": self._lines(self.x_slot, self.conv.x),
            "grad": self._lines(self.grad_slot, self.grad),
            "partials": Pointer(self._partials_slot, "fp32"),
            **self._strips(),
            "slide": self._slide(),
        }

    def plan(self) -> Plan:
        plan, (n, _, _, wide) = super().plan(), self.conv.weight.shape
        slices = self.config.split * int(self.config.strips(self.conv)) // n
        first = Images.of("fp32", self.conv.weight.shape, (1, 0, wide * n, n))
        summing = self._sum_slices(self._partials_slot, slices, self.conv.taps * n, first)
        return replace(plan, launches=(*plan.launches, summing))


PLANNERS = ByKernel(WeightPlanner, sliced=SlicedPlanner, sliding=SlidingWeightPlanner)


def planner_for(conv: WeightGradient, config: WeightConfig, device: Device) -> Planner:
    return PLANNERS.of(config)(conv.product, config, device)
