"""`attention`, and the private ops that it is made of."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.problem import broadcasts_to
from tilewright._torch.machinery import is_watched, needs_pytorchs_rules
from tilewright._tuner.task import Route, Task
from tilewright.ops._attention import plan, vendor
from tilewright.ops._attention.call import (
    ForwardCall,
    GradientsCall,
    PassCall,
    SpansCall,
    StridedCall,
    forward_flops,
)
from tilewright.ops._framework.call import FLOATS, SIXTEEN_BIT, Result, Values
from tilewright.ops._framework.dispatch import define, run

SPANS, FORWARD, GRADIENTS = "_mask_spans", "_attention", "_attention_gradients"
MAX_WIDTH = 256


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, and skip the work that the mask hides.

    `k` and `v` may have fewer heads than `q`. A row that sees nothing gives zeros. With no mask,
    this is PyTorch's own call.
    """
    if attn_mask is None:
        return vendor.pytorchs(q, k, v, None, is_causal, scale)
    return run(AttentionCall, "attention", (is_causal, scale), q, k, v, attn_mask, None)


def mask_spans(mask: Tensor, row_spans: Tensor | None = None) -> Tensor:
    """Find the spans of a mask's rows or, given those, of its columns."""
    return run(SpansCall, SPANS, (), mask, row_spans, None)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    spans: Tensor,
    *,
    scale: float,
    trains: bool,
    place: int = 0,
) -> tuple[Tensor, Tensor]:
    return run(ForwardCall, FORWARD, (trains, place), q, k, v, mask, spans, None, None, scale)


def gradients(*tensors: Tensor, scale: float, place: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    return run(GradientsCall, GRADIENTS, (place,), *tensors, None, None, None, scale)


class AttentionCall(StridedCall):
    slots, required = ("q", "k", "v", "attn_mask", "out"), ("q", "k", "v")
    option_names = ("is_causal", "scale")
    cast_by_autocast = slots[:4]
    parameters = (
        "Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, bool is_causal=False, "
        "float? scale=None"
    )

    @classmethod
    def varying_axes(cls, values: Values) -> str:
        return PassCall.varying_axes(values)

    @classmethod
    def call_operator(cls, op: str, options: Values, values: Values) -> Any:
        """A trace gets PyTorch's own call wherever that is what would run."""
        if is_for_kernels(options[1], *values[:4]):
            return super().call_operator(op, options, values)
        return _by_pytorch(options[0], options[1], *values)

    def check_arguments(self) -> None:
        q, k, v, mask, _ = self.values
        for name in "qkv":
            self.check_dtype(name, (*FLOATS, torch.float64) if name == "q" else (q.dtype,))
            if self.tensors[name].dim() < 2:
                self.refuse(name, f"must have tokens and a width, not {self._shape(name)}")
        if k.shape[-1] != q.shape[-1]:
            self.refuse("k", f"of {self._shape('k')} is not as wide as `q` of {self._shape('q')}")
        if v.shape[-2] != k.shape[-2]:
            self.refuse("v", f"of {self._shape('v')} is not as long as `k` of {self._shape('k')}")
        for name in "kv":
            heads = self.tensors[name].shape[-3:-2]
            if q.dim() > 2 and heads and heads[0] and q.shape[-3] % heads[0] and q.shape[-3] != 1:
                self.refuse(name, f"has {heads[0]} heads, which do not divide {q.shape[-3]}")
        if mask is not None:
            self._check_mask()

    def _check_mask(self) -> None:
        q, k, _, mask, _ = self.values
        self.check_dtype("attn_mask", (torch.bool, q.dtype, torch.float32))
        if self.options["is_causal"]:
            self.refuse("attn_mask", "cannot be given with `is_causal`: put both into the mask")
        scores = (*q.shape[:-1], k.shape[-2])
        if q.shape[:-3] == k.shape[:-3] and not broadcasts_to(mask.shape, scores):
            self.refuse("attn_mask", f"of {self._shape('attn_mask')} does not fit {list(scores)}")

    def _shape(self, name: str) -> str:
        return f"shape {list(self.tensors[name].shape)}"

    @property
    def results(self) -> list[Result]:
        q, _, v, *_ = self.values
        shape = (*q.shape[:-1], v.shape[-1])
        return [self.result_like("q", shape) if q.dim() == 4 else Result(shape, q.dtype)]

    @property
    def has_kernels(self) -> bool:
        return is_for_kernels(self.options["scale"], *self.values[:4])

    @property
    def scale(self) -> float:
        return scale_for(self.values[0], self.options["scale"])

    def flops(self) -> int:
        return forward_flops(*self.values[:3])

    def task(self, device: Device) -> Task[Any]:
        q, k, v, mask, _ = self.values
        mask = in_full(q, k, mask)
        spans = mask_spans(mask) if mask.is_cuda else None
        values = (q, k, v, mask, spans, None, None, self.scale)
        return ForwardCall(FORWARD, (False, 0), values).task(device)

    def plain_route(self) -> Route:
        route = partial(_by_pytorch, self.options["is_causal"], self.options["scale"])
        return partial(_unfused, route) if needs_pytorchs_rules(self.values) else route

    def route_through_others(self) -> Route:
        return partial(_without_gradients, self.scale) if self._is_ours else self.plain_route()

    def differentiable(self, again: Route) -> Route:
        return partial(_with_gradients, self.scale) if self._is_ours else self.plain_route()

    @property
    def _is_ours(self) -> bool:
        return self.has_kernels and "triton" in settings.current().backends


def is_for_kernels(scale: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether our kernels can take a call, as opposed to PyTorch alone."""
    if not isinstance(mask, Tensor) or not (q.dim() == k.dim() == v.dim() == 4 >= mask.dim()):
        return False
    if q.dtype not in SIXTEEN_BIT or (mask.requires_grad and torch.is_grad_enabled()):
        return False
    if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
        return False
    if q.shape[0] != k.shape[0] or k.shape[:2] != v.shape[:2] or q.shape[1] < k.shape[1]:
        return False
    widths = (q.shape[3], v.shape[3])
    is_empty = q.numel() == 0 or v.numel() == 0
    return not is_empty and all([n <= MAX_WIDTH and n % plan.UNIT == 0 for n in widths])  # noqa: C419


def scale_for(q: Tensor, given: float | None) -> float:
    """Give the scale as a plain number, which ties a trace to the heads' width."""
    return float(int(q.shape[-1]) ** -0.5 if given is None else given)


def in_full(q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
    """View a mask with four axes, and with a place for every query and key."""
    if mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    return mask.expand(-1, -1, q.shape[2], k.shape[2])


def _by_pytorch(is_causal: bool, scale: float | None, *values: Any) -> Tensor:
    q, k, v, mask, _ = values
    return vendor.pytorchs(q, k, v, mask, is_causal, scale)


def _unfused(route: Route, *values: Any) -> Tensor:
    """Only this form has a forward-mode derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return route(*values)


def _without_gradients(scale: float, *values: Any) -> Tensor:
    q, k, v, mask, _ = values
    mask = in_full(q, k, mask)
    return forward(q, k, v, mask, mask_spans(mask), scale=scale, trains=False)[0]


def _with_gradients(scale: float, *values: Any) -> Tensor:
    q, k, v, mask, _ = values
    mask = in_full(q, k, mask)
    if mask.shape[1] > 1 and k.shape[1] < q.shape[1]:  # a key's kernel takes one mask
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    apply: Any = _Attention.apply
    return apply(scale, q, k, v, mask)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        spans = mask_spans(mask)
        out, log_sums = forward(q, k, v, mask, spans, scale=scale, trains=True)
        ctx.scale, ctx.settings = scale, settings.overrides()
        ctx.save_for_backward(q, k, v, mask, spans, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with settings.overriding(**ctx.settings):
            key_spans = mask_spans(saved[plan.MASK], saved[plan.SPANS])
            return None, *gradients(*saved, grad, key_spans, scale=ctx.scale), None


def _as_operator(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's own call may give another layout than a trace has been promised."""
    out = attention(q, *args, **kwargs)
    if is_watched(out):
        return out
    return vendor.laid_out_like(q, out) if q.dim() == 4 else out.contiguous()


define(AttentionCall, _as_operator, "attention")
define(SpansCall, mask_spans, SPANS)
define(ForwardCall, forward, FORWARD)
define(GradientsCall, gradients, GRADIENTS)
