"""`ConvCall` checks a convolution's call, and states the problem that it stands for."""

from collections.abc import Mapping
from functools import cached_property, partial
from math import prod
from operator import index
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.switches import are_convolutions_deterministic, convolutions_use_tf32
from tilewright._torch.symbolic import specialised, varying
from tilewright._torch.tensors import memory_format_of
from tilewright._tuner.task import Route
from tilewright.ops._conv import gradient, vendor
from tilewright.ops._conv.problem import Conv, Images, Pair, dense_strides
from tilewright.ops._conv.task import ConvTask
from tilewright.ops._framework.call import Call, Result, Rewriting, Values
from tilewright.ops._framework.operators import operator_for
from tilewright.ops._framework.tensors import view_of
from tilewright.ops._gemm.activation import activation_named, activations
from tilewright.ops._gemm.call import ProductCall
from tilewright.ops._gemm.plan import RESIDUAL
from tilewright.ops._gemm.vendor import epilogue_in_place

LEADING = "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0"


class ConvCall(ProductCall):
    slots = ("x", "weight", "bias", "residual", "out")
    option_names = ("activation", "stride", "padding", "dilation", "groups", "output_padding")
    required, cast_by_autocast, addends = slots[:2], slots[:3], ("residual",)
    parameters = f"{LEADING}, int[2] dilation=1, int groups=1, *, str? activation=None, "
    parameters += "Tensor? residual=None, bool same=False"
    follows_strides, is_transposed = True, False
    uses_tf32 = staticmethod(convolutions_use_tf32)
    must_repeat = staticmethod(are_convolutions_deterministic)

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> Call:
        """An operator's padding cannot be a word, so it has `same`."""
        padding = "same" if arguments.get("same") else arguments.get("padding")
        given = {**arguments, "padding": padding}
        return super().of(op, {n: tuple(v) if type(v) is list else v for n, v in given.items()})

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Tensor:
        (x, weight, bias, residual, _), operator = values, operator_for(op)
        activation, stride, padding, dilation, groups, extra = specialised(options)
        named = cls.traced(values)
        if cls.is_transposed:
            knobs = (stride, padding, extra, groups, dilation)
            return operator(x, weight, bias, *knobs, **named)
        if isinstance(padding, str) and padding in ("same", "valid"):
            named, padding = named | {"same": padding == "same"}, 0
        named |= {"activation": activation, "residual": residual}
        return operator(x, weight, bias, stride, padding, dilation, groups, **named)

    @classmethod
    def cast(cls, options: Values, values: Values) -> tuple[Values, Values]:
        """An activation that follows the residual is held back with it."""
        options, cast = super().cast(options, values)
        is_apart = values[RESIDUAL] is not None and cast[RESIDUAL] is None
        is_late = is_apart and (found := activation_named(options[0])) and found.is_last
        return ((None, *options[1:]) if is_late else options), cast

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying("b.hw", values[0].shape)

    def flops(self) -> int:
        x, weight = self.values[:2]
        return (
            2 * prod(x.shape if self.is_transposed else self.result_shape) * prod(weight.shape[1:])
        )

    @cached_property
    def knobs(self) -> vendor.Knobs:
        stride, dilation = self._pair("stride", 1), self._pair("dilation", 1)
        padding, groups = self.options["padding"], self.options["groups"]
        if not hasattr(groups, "__index__") or groups < 1:
            self.refuse("groups", f"must be a positive integer, not {groups!r}")
        if not isinstance(padding, str):
            padding = self._pair("padding", 0)
        elif self.is_transposed or padding not in ("same", "valid"):
            named = "" if self.is_transposed else ', "same" or "valid"'
            self.refuse("padding", f"must be one integer, or two{named}, not {padding!r}")
        elif padding == "same" and stride != (1, 1):
            self.refuse("padding", f'cannot be "same" with a stride of {stride}')
        extra = self._pair("output_padding", 0) if self.is_transposed else None
        return vendor.Knobs(
            stride, (0, 0) if padding == "valid" else padding, dilation, index(groups), extra
        )

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        (x, weight), (stride, padding, _, groups, extra) = self.values[:2], self.knobs
        sizes = x.shape[-2:]
        if extra is not None:
            axes = zip(sizes, self._reaches(), stride, padding, extra, strict=True)
            sizes = [(size - 1) * s - 2 * p + reach + 1 + e for size, reach, s, p, e in axes]
        elif padding != "same":
            axes = zip(sizes, self._reaches(), stride, padding, strict=True)  # type: ignore[assignment]
            sizes = [(size + 2 * p - reach - 1) // s + 1 for size, reach, s, p in axes]  # type: ignore[misc]
        filters = weight.shape[1] * groups if self.is_transposed else weight.shape[0]
        return (*x.shape[:-3], filters, *sizes)

    @property
    def channels_last(self) -> bool:
        return any(memory_format_of(t) is torch.channels_last for t in self._batched)

    @property
    def memory_format(self) -> torch.memory_format:
        return vendor.FORMATS["nhwc" if self.channels_last else "nchw"]

    @property
    def _batched(self) -> tuple[Tensor, Tensor]:
        x, weight = self.values[:2]
        return x if x.dim() == 4 else x[None], weight

    def empty_results(self) -> Tensor:
        x, shape = self.values[0], (1, *self.result_shape)[-4:]
        images = torch.empty(
            shape, dtype=x.dtype, device=x.device, memory_format=self.memory_format
        )
        return images if x.dim() == 4 else images[0]

    @property
    def results(self) -> list[Result]:
        shape = self.result_shape
        return [Result(shape, self.result_dtype, dense_strides(shape, self.channels_last))]

    def check_arguments(self) -> None:
        x = self.values[0]
        self.check_rank("x", 3, 4)
        self.check_rank("weight", 4)
        for name, tensor in self.tensors.items():
            if tensor.dtype is not x.dtype:
                self.refuse(name, f"has dtype {tensor.dtype}, but `x` has {x.dtype}")
        self.check_activation(activations)
        self._check_channels()
        self._check_sizes()
        self.check_shape("bias", (self.result_shape[-3],))
        self.check_broadcast("residual")

    def rewriting(self) -> Rewriting | None:
        x, residual, shape = self.values[0], self.tensors.get("residual"), self.result_shape
        if x.dim() == 3:
            return lambda x, *rest: (x[None], *rest), lambda result: result[0]
        if (
            residual is None
            or not residual.numel()
            or view_of(Images, residual.expand(shape)).by_pixel
        ):
            return None
        return lambda *v: (*v[:RESIDUAL], v[RESIDUAL].expand(shape).contiguous(), None), None

    def plain_route(self) -> Route:
        return partial(vendor.plain, self.knobs, self.memory_format, self.options["activation"])

    def differentiable(self, again: Route) -> Route:
        knobs, reaches = self.knobs, self._reaches()
        if knobs.padding == "same" and not any(reach % 2 for reach in reaches):
            knobs = knobs._replace(padding=tuple(reach // 2 for reach in reaches))
        if knobs.padding == "same" or self.is_trivial or not self.has_kernels:
            return super().differentiable(again)
        convolve = partial(again, (*self.in_forward.options.values(),))
        activation = self.options["activation"]
        return partial(gradient.differentiable, convolve, knobs, self.memory_format, activation)

    @property
    def in_forward(self) -> Call:
        options = self.options | {"activation": None}
        return type(self)(self.op, [*options.values()], (*self.values[:3], None, None))

    def trivial_route(self) -> Route:
        ((shape, _, strides),), finish = self.results, epilogue_in_place(self.options["activation"])

        def run(x: Tensor, weight: Tensor, bias: Any, residual: Any, _: None) -> Tensor:
            result = x.new_empty_strided(shape, strides).zero_()  # type: ignore[arg-type]
            return finish(result if bias is None else result.add_(bias[:, None, None]), residual)

        return run

    def task(self, device: Device) -> ConvTask:
        (x, weight, bias, residual, _), knobs, shape = self.values, self.knobs, self.result_shape
        down, across = (
            [reach // 2 for reach in self._reaches()] if knobs.padding == "same" else knobs.padding
        )
        conv = Conv(
            view_of(Images, x),
            view_of(Images, weight),
            Images.dense(DTYPE_NAMES[x.dtype], shape, self.channels_last),
            None if bias is None else view_of(Images, bias[None, :, None, None]),
            None if residual is None else view_of(Images, residual.expand(shape)),
            self.options["activation"],
            knobs.stride,
            (down, across),
            knobs.dilation,
            knobs.groups,
            self.is_transposed,
            self.channels_last,
            tf32=x.dtype is torch.float32 and device.has_tf32 and convolutions_use_tf32(),
        )
        return ConvTask(conv, device)

    def _pair(self, name: str, least: int) -> Pair:
        given = self.options[name]
        members = given if isinstance(given, tuple | list) else (given,)
        if len(members) not in (1, 2) or not all(hasattr(m, "__index__") for m in members):
            self.refuse(name, f"must be one integer, or two, not {given!r}")
        if not least <= min(members) <= max(members) < 2**31:
            self.refuse(name, f"must be at least {least} and fit 32 bits, not {given!r}")
        return index(members[0]), index(members[-1])

    def _reaches(self) -> list[int]:
        """A reach runs from a window's first tap to its last."""
        axes = zip(self.values[1].shape[2:], self.knobs.dilation, strict=True)
        return [(taps - 1) * dilation for taps, dilation in axes]

    def _check_channels(self) -> None:
        (x, weight), groups = self.values[:2], self.knobs.groups
        shape = f"of shape {list(weight.shape)}"
        if weight.shape[0] % groups or not weight.shape[0]:
            self.refuse(
                "weight", f"{shape} must begin with a positive multiple of `groups`, {groups}"
            )
        wanted = weight.shape[0] if self.is_transposed else weight.shape[1] * groups
        if x.shape[-3] != wanted:
            found = f"has {x.shape[-3]} channels, but `weight` {shape}"
            self.refuse("x", f"{found} with `groups` of {groups} takes {wanted}")

    def _check_sizes(self) -> None:
        (x, weight), knobs = self.values[:2], self.knobs
        for name, tensor in (("x", x), ("weight", weight)):
            if 0 in tensor.shape[-2:]:
                self.refuse(name, f"of shape {list(tensor.shape)} has no pixels")
        limits = zip(knobs.output_padding or (0, 0), knobs.stride, knobs.dilation, strict=True)
        if any(extra >= max(stride, dilation) for extra, stride, dilation in limits):
            self.refuse("output_padding", "must be smaller than either the stride or the dilation")
        if min(self.result_shape[-2:]) < 1:
            spans = [reach + 1 for reach in self._reaches()]
            window = f"a kernel that spans {spans} and a padding of {knobs.padding}"
            self.refuse("x", f"of shape {list(x.shape)} is too small for {window}")


class TransposedConvCall(ConvCall):
    parameters = f"{LEADING}, int[2] output_padding=0, int groups=1, int[2] dilation=1, *"
    is_transposed = True
