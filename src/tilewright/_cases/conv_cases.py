"""A `ConvCase` is a convolution as a person names it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright import ops
from tilewright._cases.names import check_choices, parse_sizes
from tilewright._core.device import Device, named
from tilewright._core.errors import ArgumentError
from tilewright._gpu.program import TORCH_DTYPES
from tilewright.ops._conv.call import ConvCall
from tilewright.ops._conv.problem import Conv, dense_strides
from tilewright.ops._conv.task import ConvTask
from tilewright.ops._gemm.vendor import apply_epilogue

FORM = "NxCxHxW,FILTERSxHxW, then any of sSTRIDE, pPADDING, dDILATION, gGROUPS and bias"
EXAMPLE = "64x64x56x56,128x3x3,s2,p1"
KNOBS = {"s": "stride", "p": "padding", "d": "dilation", "g": "groups"}


@dataclass(frozen=True)
class ConvCase:
    sizes: tuple[int, ...]  # N, C, H, W, then the filters' count, height and width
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

    def __post_init__(self) -> None:
        check_choices(self, layouts=("nhwc", "nchw"))
        if min(*self.sizes, self.groups) < 1 or self.sizes[1] % self.groups:
            raise ArgumentError(f"{self.shape} needs positive sizes, and groups that divide C")
        try:
            self.problem()
        except ArgumentError:
            raise
        except RuntimeError:
            raise ArgumentError(f"{self.shape} is too large for a tensor") from None

    @classmethod
    def parse(cls, text: str, **others: Any) -> "ConvCase":
        images, _, rest = text.lower().partition(",")
        filters, *words = rest.split(",")
        matches = [re.fullmatch(r"([spdg])([0-9]{1,9})|bias", word) for word in words]
        if (images.count("x"), filters.count("x")) != (3, 2) or not all(matches):
            raise ArgumentError(f"conv2d takes {FORM}, as in {EXAMPLE}; not {text!r}")
        knobs: dict[str, Any] = {KNOBS[m[1]]: int(m[2]) for m in matches if m and m[1]}
        if len(knobs) + ("bias" in words) < len(words):
            raise ArgumentError(f"{text!r} gives something twice")
        return cls(parse_sizes(f"{images}x{filters}"), bias="bias" in words, **knobs, **others)

    @property
    def shape(self) -> str:
        words = ["x".join(map(str, part)) for part in (self.sizes[:4], self.sizes[4:])]
        for letter, name in KNOBS.items():
            words += [f"{letter}{getattr(self, name)}"] * (
                getattr(self, name) != getattr(ConvCase, name)
            )
        return ",".join(words + ["bias"] * self.bias)

    def problem(self) -> Conv:
        tensors = dict(zip(("x", "weight", "bias"), self._tensors("meta"), strict=True))
        call = ConvCall.of("conv2d", tensors | self._knobs() | {"activation": self.activation})
        call.check()
        conv: Conv = call.task(named("h100")).problem
        return replace(conv, tf32=self.dtype == "tf32")

    def task(self, device: Device) -> ConvTask:
        return ConvTask(self.problem().for_device(device), device)

    def arguments(self, where: torch.device) -> tuple[Any, ...]:
        """These are random inputs for `ours` and `eager`. cuDNN's TF32 and search are set too."""
        torch.backends.cudnn.allow_tf32 = self.dtype == "tf32"
        torch.backends.cudnn.benchmark = True
        generator = torch.Generator(where).manual_seed(1)
        return tuple(
            t if t is None else t.normal_(generator=generator) for t in self._tensors(where)
        )

    def ours(self) -> Callable[..., Any]:
        return partial(ops.conv2d, **self._knobs(), activation=self.activation)

    def eager(self) -> Callable[..., Any]:
        knobs = self._knobs()
        return lambda *args: apply_epilogue(functional.conv2d(*args, **knobs), self.activation)

    def _knobs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in KNOBS.values()}

    def _tensors(self, where: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        dtype, filters = TORCH_DTYPES["fp32" if self.dtype == "tf32" else self.dtype], self.sizes[4]
        shapes = (self.sizes[:4], (filters, self.sizes[1] // self.groups, *self.sizes[5:]))
        empty = partial(torch.empty_strided, dtype=dtype, device=where)
        x, weight = (empty(shape, dense_strides(shape, self.layout == "nhwc")) for shape in shapes)
        return x, weight, x.new_empty(filters) if self.bias else None
