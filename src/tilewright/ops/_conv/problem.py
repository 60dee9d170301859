"""A `Conv` is a convolution as plain data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, prod
from typing import Any, ClassVar

from tilewright._core.columns import cdiv
from tilewright._core.problem import VECTOR_BYTES, View
from tilewright._core.search import buckets
from tilewright.ops._gemm.problem import Matmul, Operand, TiledProblem

Pair = tuple[int, int]
Quad = tuple[int, int, int, int]

MAX_FOLDED_CHANNELS = 16


@dataclass(frozen=True)
class Images(View):
    """Images, or weights, are a view of [N, C, H, W]."""

    rank = 4

    @classmethod
    def dense(cls, dtype: str, shape: Any, channels_last: bool) -> "Images":
        return cls.of(dtype, shape, dense_strides(shape, channels_last))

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

    @cached_property
    def is_aligned(self) -> bool:
        """Each pixel's channels are contiguous, and start on a 16-byte boundary."""
        n, c, h, w = self.strides
        is_real = all(
            s > 0 for extent, s in zip(self.shape, self.strides, strict=True) if extent > 1
        )
        pitch_bytes = gcd(n, h, w) * self.item_bytes
        return c == 1 and is_real and gcd(pitch_bytes, self.misalignment_bytes) % VECTOR_BYTES == 0

    @cached_property
    def by_pixel(self) -> Operand | None:
        """The view is [N, H * W, C], if one stride describes that."""
        (n, c, h, w), (between, channel, line, pixel) = self.shape, self.strides
        if h > 1 and w > 1 and line != w * pixel:
            return None
        strides = (between, pixel if w > 1 else line, channel)
        return Operand.of(self.dtype, (n, h * w, c), strides, self.misalignment_bytes)

    @cached_property
    def as_matrix(self) -> Operand | None:
        """The view is [1, N * H * W, C], if one stride describes that."""
        if (view := self.by_pixel) is None:
            return None
        (n, pixels, c), (between, pixel, channel) = view.shape, view.strides
        if n > 1 and pixels > 1 and between != pixels * pixel:
            return None
        strides = (0, pixel if pixels > 1 else between, channel)
        return replace(view, shape=(1, n * pixels, c), strides=strides)


def dense_strides(shape: Any, channels_last: bool) -> Quad:
    _, c, h, w = (max(extent, 1) for extent in shape)
    return (h * w * c, 1, w * c, c) if channels_last else (c * h * w, h * w, w, 1)


@dataclass(frozen=True)
class Conv(TiledProblem):
    """It computes `out = activation(convolution(x, weight) + bias) + residual`."""

    x: Images
    weight: Images
    out: Images
    bias: Images | None = None  # [1, C, 1, 1]
    residual: Images | None = None  # its lines follow one another, as one stride describes
    activation: str | None = None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # before the first line and column; what comes after follows from `out`
    dilation: Pair = (1, 1)
    groups: int = 1
    is_transposed: bool = False
    channels_last: bool = False  # of `out`, whose strides may fit both formats
    tf32: bool = False

    view = Images
    always_keyed: ClassVar[tuple[str, ...]] = ("bias", "residual", "activation", "tf32", "groups")
    always_keyed += ("stride", "padding", "dilation", "is_transposed", "channels_last")

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def taps(self) -> int:
        return self.weight.shape[2] * self.weight.shape[3]

    @property
    def pixels(self) -> int:
        """These are the output's, in all its images."""
        return self.out.shape[0] * self.out.shape[2] * self.out.shape[3]

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels and not self.is_transposed

    @property
    def flops(self) -> int:
        places = self.x if self.is_transposed else self.out
        return 2 * prod(self.weight.shape) * places.shape[0] * prod(places.shape[2:])

    @property
    def precision(self) -> str:
        return self.implicit.precision

    @property
    def needs_wide_index(self) -> bool:
        # The margin covers padding, the channels that a packed copy adds, and the last tile.
        reach = (self.padding[0] + self.weight.shape[2] * self.dilation[0]) * self.x.strides[2]
        return any(2 * max(o.span, prod(o.shape)) + reach >= 2**31 for o in self.operands.values())

    @property
    def row_axis(self) -> str:
        return "b"

    def bucketed(self, varying: str) -> "Conv":
        """`varying` holds any of b, h and w."""
        axes = zip("b.hw", self.x.shape, self.out.shape, strict=True)
        # An axis that is one long has no stride to keep.
        x = [buckets.power_of_two(i) if axis in varying and o > 1 else i for axis, i, o in axes]
        out = [x[0], self.out.shape[1], *(self._out_side(axis, x[2 + axis]) for axis in (0, 1))]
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
        """This product has a row for each output pixel, and a column for each filter."""
        m, n, k, dtype = self.pixels, self.out.shape[1], prod(self.weight.shape[1:]), self.x.dtype
        pitch = cdiv(k, VECTOR_BYTES) * VECTOR_BYTES

        def as_matrix(images: Images) -> Operand:
            """Where no matrix describes it, the result is one that is as unfit for TMA."""
            return images.as_matrix or Operand.dense(dtype, (1, m, n), column_major=True)

        return Implicit(
            Operand.of(dtype, (1, m, k), (0, pitch, 1)),
            Operand.of(dtype, (1, k, n), (0, 1, pitch)),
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
        is_pointwise &= self.padding == (0, 0) and self.stride == (1, 1)
        if not is_pointwise or self.groups > 1 or self.is_transposed:
            return None
        named = dict(self.operands)
        weight = named.pop("weight").as_matrix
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
        is_narrow = self.channels <= MAX_FOLDED_CHANNELS and self.weight.shape[3] > 1
        return is_narrow and self.dilation[1] == 1

    def __str__(self) -> str:
        name = "conv_transpose2d" if self.is_transposed else "conv2d"
        extras = ["bias"] * bool(self.bias) + [self.activation or ""] * bool(self.activation)
        name = "+".join([name, *extras, *["residual"] * bool(self.residual)])
        x, taps = _joined(self.x.shape), _joined(self.weight.shape[2:])
        words = [f"{name} {x} to {self.out.shape[1]} k{taps}"]
        knobs = (("s", self.stride, 1), ("p", self.padding, 0), ("d", self.dilation, 1))
        for letter, pair, usual in knobs:
            words += [f"{letter}{_joined(dict.fromkeys(pair))}"] * (pair != (usual, usual))
        words += [f"g{self.groups}"] * (self.groups > 1) + ["tf32" if self.tf32 else self.x.dtype]
        return " ".join([*words, "nhwc" if self.channels_last else "nchw"])


@dataclass(frozen=True)
class Implicit(Matmul):
    """`a` is never in memory: it is the input, once for each tap."""

    source: Conv = field(kw_only=True)

    @cached_property
    def dram_bytes(self) -> int:
        unread = self.source.x.distinct_bytes - self.a.distinct_bytes / self.a_reuse
        return int(self.source.dram_bytes - unread)

    @property
    def a_reuse(self) -> float:
        """A stride that passes pixels by leaves them unread."""
        return max(self.a.distinct_bytes / self.source.x.distinct_bytes, 1)


def _stretched(addend: Operand | None, out: Operand) -> Operand | None:
    return addend and replace(addend, shape=out.shape)


def _joined(sizes: Any) -> str:
    return "x".join(map(str, sizes))
