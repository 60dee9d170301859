"""`ConvCall` checks a convolution's call, and states the problem that it stands for."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from math import prod
from operator import index
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._gpu.program import DTYPE_NAMES
from tilewright._torch.switches import are_convolutions_deterministic, convolutions_use_tf32
from tilewright._torch.symbolic import specialised, varying
from tilewright._tuner.task import Route, Task
from tilewright.ops._conv import gradient, vendor
from tilewright.ops._conv.problem import Conv, Images, Sides, axis_names, dense_strides
from tilewright.ops._conv.task import ConvTask
from tilewright.ops._conv.tensors import (
    LINES,
    as_sides,
    by_channel,
    describe,
    empty,
    is_channels_last,
    on_lines,
)
from tilewright.ops._framework.call import Call, Result, Rewriting, Values
from tilewright.ops._framework.operators import operator_for
from tilewright.ops._gemm.activation import activation_named, activations
from tilewright.ops._gemm.call import ProductCall
from tilewright.ops._gemm.plan import RESIDUAL
from tilewright.ops._gemm.vendor import epilogue_in_place

COUNTS = {1: "one integer", 2: "one integer, or two", 3: "one integer, or three"}


def parameters_for(dimensions: int | str, more: str = "") -> str:
    """Give an operator's schema. Its padding cannot be a word, so it has `same`."""
    sides = f"int[{dimensions}]"
    one, none = ("=1", "=0") if dimensions else ("=[1]", "=[0]")
    return (
        f"Tensor x, Tensor weight, Tensor? bias=None, {sides} stride{one}, {sides} padding{none}, "
        f"{sides} dilation{one}, int groups=1, *, str? activation=None, Tensor? residual=None, "
        f"bool same=False{more}"
    )


class ImagesCall(ProductCall):
    """What the calls of a convolution and of its weights' gradient share."""

    follows_strides = True
    uses_tf32 = staticmethod(convolutions_use_tf32)
    must_repeat = staticmethod(are_convolutions_deterministic)

    @property
    @abstractmethod
    def knobs(self) -> vendor.Knobs: ...

    @property
    @abstractmethod
    def channels_last(self) -> bool:
        """Whether the result is."""

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> Call:
        return super().of(op, {n: tuple(v) if type(v) is list else v for n, v in arguments.items()})

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return varying(axis_names(max(values[1].dim() - 2, 1)), values[0].shape)

    @property
    def results(self) -> list[Result]:
        shape = self.result_shape
        return [Result(shape, self.result_dtype, dense_strides(shape, self.channels_last))]

    def empty_results(self) -> Tensor:
        x, shape = self.values[0], self.result_shape
        if x.dim() == self.values[1].dim():
            return empty(x, shape, self.channels_last)
        return empty(x, (1, *shape), self.channels_last)[0]

    def torch_route(self, task: Task[Any], candidate: Candidate) -> Route:
        route = super().torch_route(task, candidate)
        return on_lines(route) if self.values[1].dim() == LINES else route

    def _dense_result(self) -> Images:
        n, c, *sides = self.result_shape
        shape = (n, c, *as_sides(tuple(sides), 1))
        return Images.dense(DTYPE_NAMES[self.result_dtype], shape, self.channels_last)

    def _padding(self) -> tuple[int, ...]:
        """Give what comes before the first pixel."""
        return tuple(self.knobs.padding)

    def _options_of_problem(self, device: Device) -> dict[str, Any]:
        is_fp32 = self.result_dtype is torch.float32
        return {
            "stride": as_sides(self.knobs.stride, 1),
            "padding": as_sides(self._padding(), 0),
            "dilation": as_sides(self.knobs.dilation, 1),
            "groups": self.knobs.groups,
            "channels_last": self.channels_last,
            "tf32": is_fp32 and device.has_tf32 and convolutions_use_tf32(),
        }


class ConvCall(ImagesCall):
    slots = ("x", "weight", "bias", "residual", "out")
    option_names = ("activation", *vendor.Knobs._fields, "channels_last")
    required, cast_by_autocast, addends = slots[:2], slots[:3], ("residual",)
    parameters = parameters_for(2)
    ranks: ClassVar[tuple[int, ...]] = (4,)  # that the weights may have

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any]) -> Call:
        padding = "same" if arguments.get("same") else arguments.get("padding")
        return super().of(op, {**arguments, "padding": padding})

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Tensor:
        (x, weight, bias, residual, _), named = values, cls.traced(values)
        activation, stride, padding, dilation, groups, extra, layout = specialised(options)
        if isinstance(padding, str) and padding in ("same", "valid"):
            named, padding = named | {"same": padding == "same"}, (0,) * (weight.dim() - 2)
        named |= {"activation": activation, "residual": residual}
        if extra is not None:
            named["output_padding"] = extra
        if layout is not None:
            named["channels_last"] = layout
        return operator_for(op)(x, weight, bias, stride, padding, dilation, groups, **named)

    @classmethod
    def cast(cls, options: Values, values: Values) -> tuple[Values, Values]:
        """An activation that follows the residual is held back with it."""
        options, cast = super().cast(options, values)
        is_apart = values[RESIDUAL] is not None and cast[RESIDUAL] is None
        is_late = is_apart and (found := activation_named(options[0])) and found.is_last
        return ((None, *options[1:]) if is_late else options), cast

    @property
    def is_transposed(self) -> bool:
        return self.options["output_padding"] is not None

    @property
    def dimensions(self) -> int:
        return int(self.values[1].dim() - 2)

    def flops(self) -> int:
        x, weight = self.values[:2]
        return (
            2 * prod(x.shape if self.is_transposed else self.result_shape) * prod(weight.shape[1:])
        )

    @cached_property
    def knobs(self) -> vendor.Knobs:
        stride, dilation = self._sides("stride", 1), self._sides("dilation", 1)
        padding, groups = self.options["padding"], self.options["groups"]
        if not hasattr(groups, "__index__") or groups < 1:
            self.refuse("groups", f"must be a positive integer, not {groups!r}")
        if not isinstance(padding, str):
            padding = self._sides("padding", 0)
        elif self.is_transposed or padding not in ("same", "valid"):
            named = "" if self.is_transposed else ', "same" or "valid"'
            self.refuse("padding", f"must be {COUNTS[self.dimensions]}{named}, not {padding!r}")
        elif padding == "valid":
            padding = (0,) * self.dimensions
        elif max(stride) > 1:
            self.refuse("padding", f'cannot be "same" with a stride of {stride}')
        extra = self._sides("output_padding", 0) if self.is_transposed else None
        return vendor.Knobs(stride, padding, dilation, index(groups), extra)

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        (x, weight), (stride, padding, _, groups, extra) = self.values[:2], self.knobs
        sizes = x.shape[-self.dimensions :]
        if extra is not None:
            axes = zip(sizes, self._reaches(), stride, padding, extra, strict=True)
            sizes = [(size - 1) * s - 2 * p + reach + 1 + e for size, reach, s, p, e in axes]
        elif padding != "same":
            axes = zip(sizes, self._reaches(), stride, padding, strict=True)  # type: ignore[assignment]
            sizes = [(size + 2 * p - reach - 1) // s + 1 for size, reach, s, p in axes]  # type: ignore[misc]
        filters = weight.shape[1] * groups if self.is_transposed else weight.shape[0]
        return (*x.shape[: -self.dimensions - 1], filters, *sizes)

    @property
    def channels_last(self) -> bool:
        x, weight = self.values[:2]
        if self.options["channels_last"] is not None:
            return bool(self.options["channels_last"])
        batched = x if x.dim() == weight.dim() else x[None]
        return is_channels_last(batched) or is_channels_last(weight)

    def check_arguments(self) -> None:
        x, weight = self.values[:2]
        self.check_rank("x", self.ranks[0] - 1, *self.ranks)
        self.check_rank("weight", *self.ranks)
        self.check_rank("x", weight.dim() - 1, weight.dim())
        for name, tensor in self.tensors.items():
            if tensor.dtype is not x.dtype:
                self.refuse(name, f"has dtype {tensor.dtype}, but `x` has {x.dtype}")
        self.check_activation(activations)
        self._check_channels()
        self._check_sizes()
        self.check_shape("bias", (self.result_shape[-self.dimensions - 1],))
        self.check_broadcast("residual")

    def rewriting(self) -> Rewriting | None:
        (x, weight), residual, shape = (
            self.values[:2],
            self.tensors.get("residual"),
            self.result_shape,
        )
        if x.dim() < weight.dim():
            return lambda x, *rest: (x[None], *rest), lambda result: result[0]
        if residual is None or not residual.numel() or describe(residual.expand(shape)).by_pixel:
            return None
        return lambda *v: (*v[:RESIDUAL], v[RESIDUAL].expand(shape).contiguous(), None), None

    def plain_route(self) -> Route:
        return partial(vendor.plain, self.knobs, self.channels_last, self.options["activation"])

    def differentiable(self, again: Route) -> Route:
        knobs = self.knobs._replace(padding=self._padding())
        is_uneven = self.knobs.padding == "same" and any(reach % 2 for reach in self._reaches())
        if is_uneven or knobs.overhangs or self.is_trivial or not self.has_kernels:
            return super().differentiable(again)
        convolve = partial(again, (*self.in_forward.options.values(),))
        activation = self.options["activation"]
        return partial(gradient.differentiable, convolve, knobs, self.channels_last, activation)

    @property
    def in_forward(self) -> Call:
        options = self.options | {"activation": None}
        return type(self)(self.op, [*options.values()], (*self.values[:3], None, None))

    def trivial_route(self) -> Route:
        ((shape, _, strides),), finish = self.results, epilogue_in_place(self.options["activation"])

        def run(x: Tensor, weight: Tensor, bias: Any, residual: Any, _: None) -> Tensor:
            result = x.new_empty_strided(shape, strides).zero_()  # type: ignore[arg-type]
            if bias is not None:
                result += by_channel(bias, len(shape) - 2)
            return finish(result, residual)

        return run

    def task(self, device: Device) -> ConvTask:
        x, weight, bias, residual, _ = self.values
        conv = Conv(
            describe(x),
            describe(weight),
            self._dense_result(),
            None if bias is None else describe(by_channel(bias, self.dimensions)[None]),
            None if residual is None else describe(residual.expand(self.result_shape)),
            self.options["activation"],
            is_transposed=self.is_transposed,
            **self._options_of_problem(device),
        )
        return ConvTask(conv, device)

    def _padding(self) -> tuple[int, ...]:
        if self.knobs.padding == "same":
            return tuple(reach // 2 for reach in self._reaches())
        return super()._padding()

    def _sides(self, name: str, least: int) -> Sides:
        given, count = self.options[name], self.dimensions
        members = given if isinstance(given, tuple | list) else (given,)
        if len(members) not in (1, count) or not all(hasattr(m, "__index__") for m in members):
            self.refuse(name, f"must be {COUNTS[count]}, not {given!r}")
        if not least <= min(members) <= max(members) < 2**31:
            self.refuse(name, f"must be at least {least} and fit 32 bits, not {given!r}")
        return tuple(map(index, members)) * (count // len(members))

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
        if (channels := x.shape[-self.dimensions - 1]) != wanted:
            found = f"has {channels} channels, but `weight` {shape}"
            self.refuse("x", f"{found} with `groups` of {groups} takes {wanted}")

    def _check_sizes(self) -> None:
        (x, weight), knobs = self.values[:2], self.knobs
        for name, tensor in (("x", x), ("weight", weight)):
            if 0 in tensor.shape[-self.dimensions :]:
                self.refuse(name, f"of shape {list(tensor.shape)} has no pixels")
        limits = zip(knobs.output_padding or (), knobs.stride, knobs.dilation, strict=False)
        if any(extra >= max(stride, dilation) for extra, stride, dilation in limits):
            self.refuse("output_padding", "must be smaller than either the stride or the dilation")
        if min(self.result_shape[-self.dimensions :]) < 1:
            spans = [reach + 1 for reach in self._reaches()]
            window = f"a kernel that spans {spans} and a padding of {knobs.padding}"
            self.refuse("x", f"of shape {list(x.shape)} is too small for {window}")


class Conv1dCall(ConvCall):
    parameters, ranks = parameters_for(1), (3,)


class Conv3dCall(ConvCall):
    parameters, ranks = parameters_for(3), (5,)


class TransposedConvCall(ConvCall):
    parameters = "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    parameters += "int[2] output_padding=0, int groups=1, int[2] dilation=1, *"

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Tensor:
        _, stride, padding, dilation, groups, extra, _ = specialised(options)
        knobs = (stride, padding, extra, groups, dilation)
        return operator_for(op)(*values[:3], *knobs, **cls.traced(values))

    @property
    def is_transposed(self) -> bool:
        return True


class AnyConvCall(ConvCall):
    """Backward passes, the backend and converted layers make these, of any form."""

    parameters = parameters_for("", ", int[]? output_padding=None, bool? channels_last=None")
    ranks, is_optional = (3, 4, 5), True
