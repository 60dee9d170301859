"""The planners turn a convolution and a config into launches."""

from math import gcd, prod
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.launch import Descriptor, Im2col, Int, Launch, Pointer
from tilewright._core.problem import VECTOR_BYTES
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._conv.kernels.arguments import Axis, Grid4
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.problem import Images, Implicit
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
                self.weight_slot = self._copy(B, source.weight, copies.weight, 0)
            if copies.x:
                self.x_slot = self._copy(A, source.x, copies.x, copies.margin)
        self.a, self.b = (self.x_slot, self.problem.a), (self.weight_slot, self.problem.b)

    def pointer_args(self) -> dict[str, Any]:
        conv, run = self.conv, gcd(self.conv.channels, 8)
        return {
            **self._inputs(),
            "channel_runs": make_divisor(conv.channels // run),
            "sizes": self._sizes()._replace(k=Int(conv.taps * conv.channels)),
            "out": self._out(),
            "epilogue": self._epilogue(),
            "exchange": self._exchange(),
            "slices": self._slices(),
            **self._blocks(),
            "RUN": run,
            "PRECISION": self._precision(),
            "GATHER": self.config.partials_at_once(self.device),
        }

    def hopper_args(self) -> dict[str, Any]:
        config, tiling = self.config, self._tiling()
        return {
            "a": Tiled(self._im2col(tiling.rows), True, True),
            "bs": tuple(Tiled(self._filters(width), True, True) for width in tiling.widths),
            "sizes": self._sizes()._replace(k=Int(config.steps(self.problem) * config.block_k)),
            "schedule": self._schedule(),
            "epilogue": self._hopper_epilogue(tiling),
            "exchange": self._exchange(),
            "tiling": tiling,
            "down": self._axis(0),
            "across": self._axis(1),
            "tap_steps": make_divisor(cdiv(self.conv.channels, config.block_k)),
        }

    def _inputs(self) -> dict[str, Any]:
        x = self._grid(self.x_slot, self.conv.x)
        weight = self._grid(self.weight_slot, self.conv.weight)
        return {"x": x, "weight": weight, "down": self._axis(0), "across": self._axis(1)}

    def _grid(self, slot: int, images: Images) -> Grid4:
        pointer = Pointer(slot, images.dtype, gcd(images.misalignment_bytes, VECTOR_BYTES))
        return Grid4(pointer, *map(self._stride, images.strides))

    def _axis(self, axis: int) -> Axis:
        conv = self.conv
        outputs, taps = (make_divisor(images.shape[2 + axis]) for images in (conv.out, conv.weight))
        knobs = (Int(pair[axis]) for pair in (conv.stride, conv.padding, conv.dilation))
        return Axis(Int(conv.x.shape[2 + axis]), outputs, taps, *knobs)

    def _sizes(self) -> Sizes:
        return super()._sizes()._replace(m=Int(self.problem.m, self._run(self.conv.out)))

    def _tiling(self) -> Tiling:
        if self.problem.out.strides[1] != 1:
            return super()._tiling()
        vector = gcd(self._run(self.conv.out), VECTOR_BYTES // self.conv.out.item_bytes)
        return super()._tiling()._replace(vector=vector, column_major=True)

    def _out(self) -> Matrix:
        return super()._out() if self.conv.out.as_matrix else self._by_image(OUT, self.conv.out)

    def _residual(self) -> Matrix:
        images = self.conv.residual
        assert images is not None
        return super()._residual() if images.as_matrix else self._by_image(RESIDUAL, images)

    def _run(self, images: Images) -> int:
        """A run's pixels are contiguous, and so can be accessed together."""
        view = images.by_pixel
        is_along = view is not None and view.strides[1] == 1
        return gcd(prod(images.shape[2:]), 8) if is_along else 1

    def _by_image(self, slot: int, images: Images) -> Matrix:
        assert images.by_pixel is not None
        between, run = images.by_pixel.strides[0], self._run(images)
        return self._matrix(slot, images.by_pixel)._replace(
            batch=self._stride(between),
            run=run,
            image_runs=make_divisor(prod(images.shape[2:]) // run),
        )

    def _im2col(self, rows: int) -> Descriptor:
        conv, x = self.conv, self.conv.x
        (n, c, h, w), (between, _, line, pixel) = x.shape, _with_pitches(x)
        lower = tuple(-padding for padding in conv.padding)
        # The last window's corner, from the last pixel.
        spans = zip(lower, conv.out.shape[2:], conv.stride, (h, w), strict=True)
        upper = tuple(
            first + (count - 1) * stride - (size - 1) for first, count, stride, size in spans
        )
        walk = Im2col((n, h, w, c), (between, line, pixel, 1), lower, upper, conv.stride)
        block = (1, rows, self.config.block_k)
        return Descriptor(self.x_slot, x.dtype, block, (1, 1, 1), block, conv.tf32, im2col=walk)

    def _filters(self, width: int) -> Descriptor:
        """The descriptor is of [taps, filters, channels]."""
        weight = self.conv.weight
        filters, channels, _, wide = weight.shape
        between, _, line, pixel = _with_pitches(weight)
        shape = (self.conv.taps, filters, channels)
        strides = (pixel if wide > 1 else line, between, 1)
        block = (1, width, self.config.block_k)
        return Descriptor(self.weight_slot, weight.dtype, shape, strides, block, self.conv.tf32)

    def _copy(self, slot: int, source: Images, copy: Images, margin: int) -> int:
        packed_slot = self._allocate(copy.dtype, prod(copy.shape))
        if source.by_pixel and copy.by_pixel and not margin and copy.shape[3] == source.shape[3]:
            source, copy = _as_one_line(source.by_pixel), _as_one_line(copy.by_pixel)
        n, channels, height, width = source.shape
        _, packed_channels, _, packed_width = copy.shape
        all_channels = power_of_two(packed_channels)
        block_w = min(power_of_two(packed_width), max(64, PACKED_TILE // all_channels))
        block_c = min(all_channels, PACKED_TILE // block_w)
        sizes = {"height": height, "width": width, "channels": channels, "margin": margin}
        sizes |= {"packed_width": packed_width, "packed_channels": packed_channels}
        args = {
            "source": self._grid(slot, source),
            "packed": self._grid(packed_slot, copy),
            **{name: Int(size, self._multiple(size)) for name, size in sizes.items()},
            "BLOCK_W": block_w,
            "BLOCK_C": block_c,
        }
        grid = n * height * cdiv(packed_width, block_w) * cdiv(packed_channels, block_c)
        self.launches.append(Launch(f"{KERNELS}.pack:conv_pack", grid, args, {"num_warps": 4}))
        return packed_slot


def _as_one_line(view: Operand) -> Images:
    (n, pixels, channels), (between, pixel, channel) = view.shape, view.strides
    return Images(
        view.dtype, (n, channels, 1, pixels), (between, channel, 0, pixel), view.misalignment_bytes
    )


def _with_pitches(images: Images) -> tuple[int, ...]:
    """An axis that is one long still needs an aligned stride."""
    return tuple(stride or VECTOR_BYTES for stride in images.strides)
