"""Lists a quantised layer's problems, by having `from_pretrained`'s own layer pose them."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from tilewright import ops
from tilewright._cases.posed import Posed
from tilewright._core.columns import cdiv
from tilewright._core.device import DEFAULT_CARD
from tilewright._core.search import buckets
from tilewright._models.experts import Projection
from tilewright._models.formats import Weights
from tilewright._models.layers import Buffers, QuantisedLinear, buffers_of
from tilewright._models.schemes import Scheme
from tilewright._models.weights import Weight
from tilewright.ops._framework.inspection import task_of
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK


def problems(weight: Weight, tokens: int, dtype: torch.dtype) -> Iterator[Posed]:
    scheme = weight.scheme
    assert scheme is not None
    with torch.device("meta"), torch.no_grad():
        buffers = _buffers(weight, scheme, dtype)
        layer = QuantisedLinear(scheme, weight.n, weight.k, weight.has_bias).to(dtype)
        layer.fill(buffers)
        if not weight.experts:
            found = [_posed(weight, *layer.call(torch.empty(tokens, weight.k, dtype=dtype)))]
        elif scheme.activations:
            experts = Projection(scheme, weight.k, weight.n)
            experts.fill_with([buffers] * weight.experts)
            rows = torch.empty(tokens * weight.chosen, weight.k, dtype=dtype)
            owners, ends = (torch.empty(n, dtype=torch.int32) for n in (len(rows), weight.experts))
            found = [_posed(weight, ops.grouped_mm, *experts.grouped_call(rows, owners, ends))]
        else:  # each expert is multiplied alone, by up to every token
            inputs = (torch.empty(rows, weight.k, dtype=dtype) for rows in _buckets_up_to(tokens))
            found = [_posed(weight, *layer.call(x)) for x in inputs]
    yield from found


def _buckets_up_to(tokens: int) -> list[int]:
    sides = (1, *buckets.SIDES, *buckets.LONG_SIDES)
    return sorted({buckets.of_side(min(side, tokens)) for side in sides})


def _buffers(weight: Weight, scheme: Scheme, dtype: torch.dtype) -> Buffers:
    n, k = weight.n, weight.k
    values = torch.empty(n, k, dtype=torch.float8_e4m3fn if scheme.is_float else torch.int8)
    rows = 1 if scheme.span == "tensor" and not weight.experts else n
    shape = (cdiv(n, SCALE_BLOCK) if scheme.by_block else rows, cdiv(k, scheme.group or k))
    scale = torch.empty(shape, dtype=dtype if scheme.format == "compressed-tensors" else torch.half)
    zero = None if scheme.is_symmetric else torch.empty(shape, dtype=torch.int8)
    is_static = scheme.activations and scheme.activations.is_static
    return buffers_of(
        Weights(values, scale, zero, None, torch.empty(()) if is_static else None), scheme
    )


def _posed(weight: Weight, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Posed:
    arguments = inspect.signature(op).bind(*args, **kwargs)
    arguments.apply_defaults()
    task, _ = task_of(op.__name__, arguments.arguments, DEFAULT_CARD)  # no card changes these
    return Posed(task.op, task.as_given, weight.label)
