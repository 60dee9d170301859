"""A `Conv` is a convolution as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, starmap
from math import gcd, prod
from typing import Any, ClassVar

from tilewright._core.columns import cdiv
from tilewright._core.problem import VECTOR_BYTES, View
from tilewright._core.search import buckets
from tilewright.ops._conv.walks import Walk
from tilewright.ops._gemm.problem import Matmul, Operand, TiledProblem, precision_of

Sides = tuple[int, ...]  # one number for each of H and W, or of D, H and W

MAX_FOLDED_CHANNELS = 16
MAX_PHASES = 16  # along one axis; a kernel has a table of them


@dataclass(frozen=True)
class Images(View):
    """Images, or weights, are a view of [N, C, H, W] or [N, C, D, H, W]. A line has an H of 1."""

    @classmethod
    def dense(cls, dtype: str, shape: Any, channels_last: bool) -> "Images":
        return cls.of(dtype, shape, dense_strides(shape, channels_last))

    @property
    def sides(self) -> Sides:
        return self.shape[2:]

    @cached_property
    def distinct_bytes(self) -> int:
        return self.item_bytes * min(prod(self.shape), self.span)

    @property
    def transposed(self) -> "Images":
        """N and C are swapped."""
        (n, c, *sizes), (between, channel, *steps) = self.shape, self.strides
        return Images.of(
            self.dtype, (c, n, *sizes), (channel, between, *steps), self.misalignment_bytes
        )

    @property
    def turned(self) -> "Images":
        """H and W are swapped."""
        (*shape, h, w), (*strides, line, pixel) = self.shape, self.strides
        return replace(self, shape=(*shape, w, h), strides=(*strides, pixel, line))

    @cached_property
    def is_aligned(self) -> bool:
        """Each pixel's channels are contiguous, and start on a 16-byte boundary."""
        n, c, *steps = self.strides
        is_real = all(
            s > 0 for extent, s in zip(self.shape, self.strides, strict=True) if extent > 1
        )
        pitch_bytes = gcd(n, *steps) * self.item_bytes
        return c == 1 and is_real and gcd(pitch_bytes, self.misalignment_bytes) % VECTOR_BYTES == 0

    @cached_property
    def by_pixel(self) -> Operand | None:
        """The view is [N, pixels, C], if one stride describes that."""
        (n, c, *sides), (between, channel, *steps) = self.shape, self.strides
        long = [(side, step) for side, step in zip(sides, steps, strict=True) if side > 1]
        if any(outer != side * step for (_, outer), (side, step) in pairwise(long)):
            return None
        strides = (between, long[-1][1] if long else 0, channel)
        return Operand.of(self.dtype, (n, prod(sides), c), strides, self.misalignment_bytes)

    @cached_property
    def as_matrix(self) -> Operand | None:
        """The view is [1, N * pixels, C], if one stride describes that."""
        if (view := self.by_pixel) is None:
            return None
        (n, pixels, c), (between, pixel, channel) = view.shape, view.strides
        if n > 1 and pixels > 1 and between != pixels * pixel:
            return None
        strides = (0, pixel if pixels > 1 else between, channel)
        return replace(view, shape=(1, n * pixels, c), strides=strides)


def dense_strides(shape: Any, channels_last: bool) -> tuple[int, ...]:
    _, c, *sides = (max(extent, 1) for extent in shape)
    steps = [prod(sides[axis + 1 :]) for axis in range(len(sides))]
    if channels_last:
        return c * prod(sides), 1, *(c * step for step in steps)
    return c * prod(sides), prod(sides), *steps


@dataclass(frozen=True)
class Conv(TiledProblem):
    """It computes `out = activation(convolution(x, weight) + bias) + residual`."""

    x: Images
    weight: Images
    out: Images
    bias: Images | None = None  # with one image of one pixel
    residual: Images | None = None  # its lines follow one another, as one stride describes
    activation: str | None = None
    stride: Sides = (1, 1)
    padding: Sides = (0, 0)  # before the first pixel; what comes after follows from `out`
    dilation: Sides = (1, 1)
    groups: int = 1
    is_transposed: bool = False
    channels_last: bool = False  # of `out`, whose strides may fit both formats
    tf32: bool = False

    view = Images
    always_keyed: ClassVar[tuple[str, ...]] = ("bias", "residual", "activation", "tf32", "groups")
    always_keyed += ("stride", "padding", "dilation", "is_transposed", "channels_last")

    @classmethod
    def from_key(cls, described: Mapping[str, Any]) -> Any:
        conv = super().from_key(described)
        ranks = {len(images.sides) for images in conv.operands.values()}
        if ranks | {*map(len, (conv.stride, conv.padding, conv.dilation))} not in ({2}, {3}):
            raise ValueError("its operands and options must all have two dimensions, or three")
        return conv

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.out.shape[1] // self.groups

    @property
    def filters(self) -> Images:
        """See the weights as [filters, channels, ...]. One of the two counts is only a group's."""
        return self.weight.transposed if self.is_transposed else self.weight

    @property
    def taps(self) -> int:
        return prod(self.weight.sides)

    @property
    def pixels(self) -> int:
        """These are the output's, in all its images."""
        return self.out.shape[0] * prod(self.out.sides)

    @cached_property
    def walks(self) -> tuple[Walk, ...]:
        """Give one for each axis. It must have `few_phases`."""
        sides = (self.x.sides, self.out.sides, self.weight.sides)
        walks = map(Walk, *sides, self.stride, self.padding, self.dilation)
        return tuple(walk.transposed() if self.is_transposed else walk for walk in walks)

    @property
    def moving_walks(self) -> tuple[Walk, ...]:
        """Leave out the height of a line."""
        is_line = len(self.walks) == 2 and self.walks[0].is_still
        return self.walks[1:] if is_line else self.walks

    @property
    def phases(self) -> int:
        return prod(self.stride) if self.is_transposed else 1

    @property
    def few_phases(self) -> bool:
        return not self.is_transposed or max(self.stride) <= MAX_PHASES

    @property
    def depth(self) -> int:
        """Count the products in one output, on average over the phases."""
        return int(cdiv(self.taps * self.group_channels, self.phases))

    @property
    def is_depthwise(self) -> bool:
        """Whether the depthwise kernels take it: it is flat, and each filter reads one channel."""
        has_own_filters = not self.is_transposed or self.group_filters == 1
        return 1 < self.groups == self.channels and len(self.stride) == 2 and has_own_filters

    @property
    def flops(self) -> int:
        places = self.x if self.is_transposed else self.out
        return 2 * prod(self.weight.shape) * places.shape[0] * prod(places.shape[2:])

    @property
    def precision(self) -> str:
        return precision_of(self.x, self.tf32)

    @property
    def needs_wide_index(self) -> bool:
        # The margin covers padding, the channels that a packed copy adds, and the last tile.
        axes = zip(self.padding, self.weight.sides, self.dilation, self.x.strides[2:], strict=True)
        reach = sum((padding + taps * dilation) * step for padding, taps, dilation, step in axes)
        return any(2 * max(o.span, prod(o.shape)) + reach >= 2**31 for o in self.operands.values())

    @property
    def row_axis(self) -> str:
        return "b"

    def bucketed(self, varying: str) -> "Conv":
        """`varying` holds any of b, d, h and w."""
        axes = zip(axis_names(len(self.stride)), self.x.shape, self.out.shape, strict=True)
        # An axis that is one long has no stride to keep.
        x = [buckets.power_of_two(i) if axis in varying and o > 1 else i for axis, i, o in axes]
        out = [x[0], self.out.shape[1], *starmap(self._out_side, enumerate(x[2:]))]
        resized = {"x": x, "out": out} | ({"residual": out} if self.residual else {})
        images: dict[str, Any] = {n: self.operands[n].resized(s) for n, s in resized.items()}
        return replace(self, **images)

    def _out_side(self, axis: int, side: int) -> int:
        """The output would have this side if the input had that one."""
        stride, gain = self.stride[axis], side - self.x.shape[2 + axis]
        if self.is_transposed or stride == 1:
            return self.out.shape[2 + axis] + gain * stride
        reach = (self.weight.shape[2 + axis] - 1) * self.dilation[axis]
        return (side + 2 * self.padding[axis] - reach - 1) // stride + 1

    @cached_property
    def implicit(self) -> "Implicit":
        """Give the product with a row for each window, a column for each filter, and a batch entry
        for each phase.
        """
        m, n = self.out.shape[0] * prod(walk.outputs for walk in self.walks), self.out.shape[1]
        k, batch, dtype = self.depth, self.phases, self.x.dtype
        pitch = cdiv(k, VECTOR_BYTES) * VECTOR_BYTES

        def as_matrix(images: Images) -> Operand:
            """Where no matrix describes it, the result is one that is as unfit for TMA."""
            whole = images.as_matrix
            if whole is None or (batch > 1 and whole.strides[2] != 1):
                return Operand.dense(dtype, (batch, m, n), column_major=True)
            _, row, col = whole.strides
            return Operand.of(
                dtype, (batch, m, n), (row, batch * row, col), whole.misalignment_bytes
            )

        return Implicit(
            Operand.of(dtype, (batch, m, k), (0, pitch, 1)),
            Operand.of(dtype, (batch, k, n), (n * pitch, 1, pitch)),
            as_matrix(self.out),
            self.bias.as_matrix if self.bias else None,
            as_matrix(self.residual) if self.residual else None,
            self.activation,
            tf32=self.tf32,
            wide_index=self.needs_wide_index,
            source=self,
        )

    @cached_property
    def plain_product(self) -> tuple[Matmul, bool] | None:
        """A 1x1 convolution is this product. The flag says if the weights are its left operand."""
        is_pointwise = self.taps == 1 and self.x.shape[2:] == self.out.shape[2:]
        is_pointwise &= max(self.padding) == 0 and max(self.stride) == 1
        if not is_pointwise or self.groups > 1:
            return None
        named = {name: images for name, images in self.operands.items() if name != "weight"}
        weight = self.filters.as_matrix
        assert weight is not None
        views = {name: images.as_matrix for name, images in named.items()}
        if None in views.values():
            views = {name: images.by_pixel for name, images in named.items()}
        if (x := views["x"]) is None or (out := views["out"]) is None:
            return None
        bias, residual = (_stretched(views.get(name), out) for name in ("bias", "residual"))
        weight = replace(weight, shape=(out.shape[0], *weight.shape[1:]))
        product = Matmul(x, weight.transposed, out, bias, residual, self.activation, tf32=self.tf32)
        if self.channels_last or out.shape[1] == 1 or out.strides[2] == 1:
            return product, False
        return product.transposed, True

    @property
    def folds(self) -> bool:
        """Few channels make poor loads, so a stem takes a window's whole width as its channels."""
        is_narrow = self.channels <= MAX_FOLDED_CHANNELS and self.weight.shape[-1] > 1
        return is_narrow and self.dilation[-1] == 1 and self.groups == 1 and not self.is_transposed

    @property
    def is_line(self) -> bool:
        return len(self.stride) == 2 and {
            self.x.shape[2],
            self.weight.shape[2],
            self.out.shape[2],
        } == {1}

    @cached_property
    def upright(self) -> "Conv":
        """Stand channels-last depthwise lines on end, as that kernel's strips run downwards."""
        if not (self.is_depthwise and self.is_line and self.x.strides[1] == 1):
            return self
        turned: dict[str, Any] = {name: images.turned for name, images in self.operands.items()}
        knobs = {name: getattr(self, name)[::-1] for name in ("stride", "padding", "dilation")}
        return replace(self, **turned, **knobs)

    @property
    def name(self) -> str:
        return f"conv{'_transpose' * self.is_transposed}{len(self.stride) - self.is_line}d"

    def __str__(self) -> str:
        extras = ["bias"] * bool(self.bias) + [self.activation or ""] * bool(self.activation)
        name = "+".join([self.name, *extras, *["residual"] * bool(self.residual)])
        shown = slice(int(self.is_line), None)
        x, taps = _joined(self.x.shape[:2] + self.x.sides[shown]), _joined(self.weight.sides[shown])
        words = [f"{name} {x} to {self.out.shape[1]} k{taps}"]
        knobs = (("s", self.stride, 1), ("p", self.padding, 0), ("d", self.dilation, 1))
        for letter, each, usual in knobs:
            distinct = set(each[shown])
            if distinct != {usual}:
                words.append(letter + _joined(each[shown] if len(distinct) > 1 else distinct))
        words += [f"g{self.groups}"] * (self.groups > 1) + ["tf32" if self.tf32 else self.x.dtype]
        return " ".join([*words, "nhwc" if self.channels_last else "nchw"])


@dataclass(frozen=True)
class Implicit(Matmul):
    """`a` is never in memory: it is the input, once for each tap."""

    source: Conv = field(kw_only=True)

    @cached_property
    def dram_bytes(self) -> int:
        x_bytes = self.source.x.distinct_bytes
        unread = max(x_bytes - self._window_bytes * self.batch, 0)  # if a stride passes pixels by
        return int(self.source.dram_bytes - unread)

    @property
    def a_reuse(self) -> float:
        return max(self._window_bytes / self.source.x.distinct_bytes, 1)

    @property
    def _window_bytes(self) -> int:
        return self.a.distinct_bytes * self.source.groups


def axis_names(rank: int) -> str:
    """Name the axes of images that have so many dimensions, as `bucketed` knows them."""
    return "b." + "dhw"[-rank:]


def _stretched(addend: Operand | None, out: Operand) -> Operand | None:
    return addend and replace(addend, shape=out.shape)


def _joined(sizes: Any) -> str:
    return "x".join(map(str, sizes))
