"""A `ConvCase` is a convolution, or one of its gradients, as a person names it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._cases.names import check_choices, parse_sizes
from tilewright._core.device import Device, named
from tilewright._core.errors import ArgumentError
from tilewright._core.trial import Candidate
from tilewright._gpu.program import TORCH_DTYPES
from tilewright._tuner.task import Task
from tilewright.ops._conv import vendor
from tilewright.ops._conv.call import AnyConvCall
from tilewright.ops._conv.problem import Conv, dense_strides
from tilewright.ops._conv.weight_gradient.call import WeightCall
from tilewright.ops._framework.call import Call
from tilewright.ops._framework.dispatch import run

# Each op's dimensions, with an example of its sizes.
CONVOLUTIONS = {
    "conv1d": ("L", "16x80x3000,768x3,p1"),
    "conv2d": ("HxW", "64x64x56x56,128x3x3,s2,p1"),
    "conv3d": ("DxHxW", "1x96x8x120x208,96x3x3x3,p1"),
    "conv_transpose2d": ("HxW", "16x512x32x32,256x2x2,s2"),
}
KNOBS = {"s": "stride", "p": "padding", "d": "dilation", "g": "groups"}
GRADIENTS = ("input_grad", "weight_grad")


@dataclass(frozen=True)
class ConvCase:
    sizes: tuple[int, ...]  # N, C and the input's sides, then the filters' count and their sides
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    bias: bool = False
    dtype: str = "bf16"
    layout: str = "nhwc"
    activation: str | None = None
    op: str = "conv2d"
    label: str = ""
    gradient: str | None = None  # one of GRADIENTS, in place of the result

    def __post_init__(self) -> None:
        check_choices(self, layouts=("nhwc", "nchw"))
        images, filters = self._shapes
        if min(*self.sizes, self.groups) < 1 or images[1] % self.groups or filters[0] % self.groups:
            wanted = "positive sizes, and groups that divide C and the filters"
            raise ArgumentError(f"{self.shape} needs {wanted}")
        if self.gradient and (self.bias or self.activation):
            raise ArgumentError(f"{self.gradient} takes neither a bias nor an activation")
        try:
            self.problem()
        except ArgumentError:
            raise
        except RuntimeError:
            raise ArgumentError(f"{self.shape} is too large for a tensor") from None

    @classmethod
    def parse(cls, op: str, text: str, **others: Any) -> "ConvCase":
        sides, example = CONVOLUTIONS[op]
        images, _, rest = text.lower().partition(",")
        filters, *words = rest.split(",")
        pattern = "|".join(["([spdg])([0-9]{1,9})", "bias", *GRADIENTS])
        matches, count = [re.fullmatch(pattern, word) for word in words], sides.count("x") + 1
        if (images.count("x"), filters.count("x")) != (count + 1, count) or not all(matches):
            form = f"NxCx{sides},FILTERSx{sides}, then any of sSTRIDE, pPADDING, dDILATION, gGROUPS"
            form += f", bias, and {' or '.join(GRADIENTS)}"
            raise ArgumentError(f"{op} takes {form}, as in {example}; not {text!r}")
        knobs: dict[str, Any] = {KNOBS[m[1]]: int(m[2]) for m in matches if m and m[1]}
        if gradients := [word for word in words if word in GRADIENTS]:
            knobs["gradient"] = gradients[0]
        if len(knobs) + ("bias" in words) < len(words):
            raise ArgumentError(f"{text!r} gives something twice")
        return cls(
            parse_sizes(f"{images}x{filters}"), bias="bias" in words, op=op, **knobs, **others
        )

    @property
    def shape(self) -> str:
        words = ["x".join(map(str, part)) for part in self._shapes]
        for letter, name in KNOBS.items():
            words += [f"{letter}{getattr(self, name)}"] * (
                getattr(self, name) != getattr(ConvCase, name)
            )
        return ",".join(filter(None, [*words, self.bias and "bias", self.gradient]))  # type: ignore[list-item]

    def problem(self) -> Conv:
        problem: Conv = self._task().problem
        return replace(problem, tf32=self.dtype == "tf32")

    def task(self, device: Device) -> Task[Any]:
        return type(self._task())(self.problem().for_device(device), device)

    def arguments(self, where: torch.device) -> tuple[Any, ...]:
        """These are random inputs for `ours` and `eager`. cuDNN's TF32 and search are set too."""
        torch.backends.cudnn.allow_tf32 = self.dtype == "tf32"
        torch.backends.cudnn.benchmark = True
        generator = torch.Generator(where).manual_seed(1)
        return tuple(
            t if t is None else t.normal_(generator=generator) for t in self._call(where).values
        )

    def ours(self) -> Callable[..., Any]:
        call = self._call("meta")
        return partial(run, type(call), call.op, (*call.options.values(),))

    def eager(self) -> Callable[..., Any]:
        """Give PyTorch's call for it, which for a gradient is the one that autograd makes."""
        call, task = self._call("meta"), self._task()
        is_backward = self.gradient == GRADIENTS[0] and call.options["output_padding"] is not None
        family = vendor.BACKWARD if is_backward else vendor.CUDNN
        return call.torch_route(task, Candidate("torch", family))

    @property
    def _shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        cut = len(self.sizes) // 2 + 1
        return self.sizes[:cut], self.sizes[cut:]

    def _task(self) -> Task[Any]:
        return self._call("meta").task(named("h100"))

    def _call(self, where: Any) -> Call:
        images, (filters, *taps) = self._shapes
        dtype = TORCH_DTYPES["fp32" if self.dtype == "tf32" else self.dtype]
        is_last, is_transposed = self.layout == "nhwc", "transpose" in self.op

        def empty(*shape: int) -> Tensor:
            strides = dense_strides(shape, is_last)
            return torch.empty_strided(shape, strides, dtype=dtype, device=where)

        def checked(kind: type[Call], **given: Any) -> Call:
            call = kind.of(self.op, {"channels_last": is_last, **given})
            call.check()
            return call

        ends = (images[1], filters) if is_transposed else (filters, images[1])
        x, weight = empty(*images), empty(ends[0], ends[1] // self.groups, *taps)
        each = [(option,) * len(taps) for option in (self.stride, self.padding, self.dilation, 0)]
        knobs = vendor.Knobs(
            each[0], each[1], each[2], self.groups, each[3] if is_transposed else None
        )
        epilogue = {
            "bias": x.new_empty(filters) if self.bias else None,
            "activation": self.activation,
        }
        forward = checked(AnyConvCall, x=x, weight=weight, **knobs._asdict(), **epilogue)
        if self.gradient is None:
            return forward
        grad = empty(*forward.results[0].shape)
        if self.gradient == GRADIENTS[0]:
            back = knobs.for_input_gradient(images[2:], taps)
            return checked(AnyConvCall, x=grad, weight=weight, **back._asdict())
        read, made = (grad, x) if is_transposed else (x, grad)
        return checked(WeightCall, x=read, grad=made, kernel_size=taps, **knobs._asdict())
