"""The planners turn a convolution and a config into launches."""

from math import gcd, prod
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.launch import Descriptor, Im2col, Int, Launch, Pointer
from tilewright._core.problem import VECTOR_BYTES
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._conv.kernels.arguments import Axis, Grid, Groups, Phase, Phases, PhaseStore
from tilewright.ops._conv.packing import lies_along_filters, packing
from tilewright.ops._conv.problem import Images, Implicit
from tilewright.ops._conv.walks import Walk
from tilewright.ops._gemm.kernels.arguments import Matrix, Sizes, Tiled, Tiling
from tilewright.ops._gemm.plan import OUT, RESIDUAL, A, B, Planner, make_divisor
from tilewright.ops._gemm.problem import Operand

KERNELS = f"{__package__}.kernels"
PACKED_TILE = 4096


class PlainPlanner(Planner):
    first_scratch = OUT + 1


class SwappedPlanner(PlainPlanner):
    input_slots = (B, A)


class ConvPlanner(PlainPlanner):
    """`conv`, and the slots of its input and weights, are those after any copies."""

    problem: Implicit
    kernels = KERNELS + ".{0}:conv_{0}"

    def _place_inputs(self) -> None:
        self.conv, self.x_slot, self.weight_slot = self.problem.source, A, B
        if self.config.pack_a:
            source, copies = self.conv, packing(self.conv)
            self.conv = copies.conv
            if copies.weight:
                self.weight_slot = self._copy(B, source.filters, copies.weight, 0)
            if copies.x:
                self.x_slot = self._copy(A, source.x, copies.x, copies.margin)
        self.a, self.b = (self.x_slot, self.problem.a), (self.weight_slot, self.problem.b)

    def pointer_args(self) -> dict[str, Any]:
        conv = self.conv
        return {
            "x": self._grid(self.x_slot, conv.x),
            "weight": self._grid(self.weight_slot, conv.filters),
            **self._windows(conv.moving_walks),
            "groups": self._groups(),
            "channel_runs": make_divisor(conv.group_channels // self._channel_run()),
            "sizes": self._sizes()._replace(k=Int(conv.depth)),
            "pixels": Int(conv.pixels) if conv.phases > 1 else None,
            "out": self._out(),
            "epilogue": self._epilogue(),
            **self._pointer_options(),
        }

    def _pointer_options(self) -> dict[str, Any]:
        return {
            "exchange": self._exchange(),
            "slices": self._slices(),
            **self._blocks(),
            "RUN": self._channel_run(),
            "PRECISION": self._precision(),
            "GATHER": self.config.partials_at_once(self.device),
        }

    def hopper_args(self) -> dict[str, Any]:
        config, tiling = self.config, self._tiling()
        return {
            "a": Tiled(self._im2col(tiling.rows, config.block_k), True, True),
            "bs": tuple(map(self._filters, tiling.widths)),
            "sizes": self._sizes()._replace(k=Int(config.steps(self.problem) * config.block_k)),
            "schedule": self._schedule(),
            "epilogue": self._hopper_epilogue(tiling),
            "exchange": self._exchange(),
            "tiling": tiling,
            **self._windows(self.conv.moving_walks),
            "groups": self._groups(),
            "tap_steps": make_divisor(cdiv(self.conv.group_channels, config.block_k)),
        }

    def _grid(self, slot: int, images: Images) -> Grid:
        pointer = Pointer(slot, images.dtype, gcd(images.misalignment_bytes, VECTOR_BYTES))
        between, channel, *steps = map(self._stride, images.strides)
        return Grid(pointer, between, channel, steps[0] if steps[2:] else None, *steps[-2:])

    def _windows(self, walks: tuple[Walk, ...]) -> dict[str, Any]:
        """Give the axes and the phases of these walks, which are the last of the problem's."""
        sides = (images.sides[-len(walks) :] for images in (self.conv.weight, self.conv.out))
        phases = map(_phases, walks, *sides) if self.conv.is_transposed else ()
        return {"axes": tuple(map(axis_of, walks)), "phases": tuple(phases)}

    def _groups(self) -> Groups:
        conv = self.conv
        if conv.groups == 1:
            return Groups()
        sizes = (Int(n, self._multiple(n)) for n in (conv.group_channels, conv.group_filters))
        return Groups(make_divisor(cdiv(conv.group_filters, self.config.block_n)), *sizes)

    def _channel_run(self) -> int:
        return self._multiple(self.conv.group_channels)

    def _sizes(self) -> Sizes:
        return super()._sizes()._replace(m=Int(self.problem.m, self._run(self.conv.out)))

    def _tiling(self) -> Tiling:
        if self.problem.out.strides[1] != 1:
            return super()._tiling()
        vector = gcd(self._run(self.conv.out), VECTOR_BYTES // self.conv.out.item_bytes)
        return super()._tiling()._replace(vector=vector, column_major=True)

    def _store(self, tiling: Tiling) -> Any:
        if self.conv.phases == 1:
            return super()._store(tiling)
        return PhaseStore(**self._windows(self.conv.moving_walks), out=self._out())

    def _out(self) -> Matrix:
        return self._by_pixel(OUT, self.conv.out)

    def _residual(self) -> Matrix:
        images = self.conv.residual
        assert images is not None
        if images.as_matrix:
            return self._addend(RESIDUAL, images.as_matrix)
        return self._by_pixel(RESIDUAL, images)

    def _run(self, images: Images) -> int:
        """A run's pixels are contiguous, and so can be accessed together."""
        view = images.by_pixel
        is_along = view is not None and view.strides[1] == 1 and self.conv.phases == 1
        return gcd(prod(images.sides), 8) if is_along else 1

    def _by_pixel(self, slot: int, images: Images) -> Matrix:
        """See images as a matrix with a row for each pixel of each."""
        if images.as_matrix:
            return self._matrix(slot, images.as_matrix)
        assert images.by_pixel is not None
        between, run = images.by_pixel.strides[0], self._run(images)
        return self._matrix(slot, images.by_pixel)._replace(
            batch=self._stride(between),
            run=run,
            image_runs=make_divisor(prod(images.sides) // run),
        )

    def _im2col(self, pixels: int, channels: int) -> Descriptor:
        x, walks = self.conv.x, self.conv.walks
        # An axis that is one long still needs an aligned stride.
        between, _, *steps = (stride or VECTOR_BYTES for stride in x.strides)
        walk = Im2col(
            (x.shape[0], *x.sides, x.shape[1]),
            (between, *steps, 1),
            tuple(-walk.padding for walk in walks),
            tuple(walk.last_corner for walk in walks),
            tuple(walk.stride for walk in walks),
        )
        block = (1, pixels, channels)
        return Descriptor(
            self.x_slot, x.dtype, block, (1, 1, 1), block, self.conv.tf32, im2col=walk
        )

    def _filters(self, width: int) -> Tiled:
        """The descriptor is of [taps, filters, channels], or has the last two swapped."""
        conv, depth = self.conv, self.config.block_k
        is_swapped = lies_along_filters(conv)
        weights = (conv.weight if is_swapped else conv.filters).by_pixel
        assert weights is not None
        (rows, taps, cols), (row, tap, _) = weights.shape, weights.strides
        strides = (tap or VECTOR_BYTES, row or VECTOR_BYTES, 1)
        block = (1, depth, width) if is_swapped else (1, width, depth)
        layout = ((taps, rows, cols), strides, block)
        return Tiled(
            Descriptor(self.weight_slot, conv.x.dtype, *layout, conv.tf32), not is_swapped, True
        )

    def _copy(self, slot: int, source: Images, copy: Images, margin: int) -> int:
        packed_slot = self._allocate(copy.dtype, prod(copy.shape))
        if source.by_pixel and copy.by_pixel and not margin and copy.shape[-1] == source.shape[-1]:
            source, copy = _as_one_line(source.by_pixel), _as_one_line(copy.by_pixel)
        n, channels, *depth, height, width = source.shape
        _, packed_channels, *_, packed_width = copy.shape
        all_channels = power_of_two(packed_channels)
        block_w = min(power_of_two(packed_width), max(64, PACKED_TILE // all_channels))
        block_c = min(all_channels, PACKED_TILE // block_w)
        sizes = {"height": height, "width": width, "channels": channels, "margin": margin}
        sizes |= {"packed_width": packed_width, "packed_channels": packed_channels}
        args = {
            "source": self._grid(slot, source),
            "packed": self._grid(packed_slot, copy),
            "depth": Int(depth[0]) if depth else None,
            **{name: Int(size, self._multiple(size)) for name, size in sizes.items()},
            "BLOCK_W": block_w,
            "BLOCK_C": block_c,
        }
        lines = n * prod(depth) * height
        grid = lines * cdiv(packed_width, block_w) * cdiv(packed_channels, block_c)
        self.launches.append(Launch(f"{KERNELS}.pack:conv_pack", grid, args, {"num_warps": 4}))
        return packed_slot


def _as_one_line(view: Operand) -> Images:
    (n, pixels, channels), (between, pixel, channel) = view.shape, view.strides
    return Images(
        view.dtype, (n, channels, 1, pixels), (between, channel, 0, pixel), view.misalignment_bytes
    )


def axis_of(walk: Walk) -> Axis:
    options = map(Int, (walk.stride, walk.padding, walk.dilation))
    return Axis(Int(walk.size), make_divisor(walk.outputs), make_divisor(walk.taps), *options)


def _phases(walk: Walk, taps: int, outputs: int) -> Phases:
    each = []
    for phase in walk.phases:
        _, multiplier, shift = make_divisor(max(phase.taps, 1))
        each.append(
            Phase(Int(phase.taps), multiplier, shift, Int(phase.last_tap), Int(phase.padding))
        )
    return Phases(tuple(each), make_divisor(len(each)), Int(walk.tap_step), Int(taps), Int(outputs))
