"""A product that uses each element once is spelled out, for Inductor to fuse with its inputs."""

from typing import Any

import torch
from torch.fx import Node

from tilewright._compiler.nodes import VIEWS, Builder, aten, is_call, same_strides, value
from tilewright._core import settings
from tilewright._torch.symbolic import same


def becomes_elementwise(product: Node) -> bool:
    if not is_call(product, aten.mm.default, aten.bmm.default):
        return False
    build = Builder(product)
    if not (result := _outer(build, *product.args) or _gathered(build, *product.args)):
        return False
    if not same_strides(value(result), value(product)):
        result = build(aten.clone.default, result, memory_format=torch.contiguous_format)
    product.replace_all_uses_with(result)
    return True


def _outer(build: Builder, a: Any, b: Any) -> Node | None:
    """A rotary embedding's angles are such a product."""
    return build(aten.mul.Tensor, a, b) if same(value(a).shape[-1:], [1]) else None


def _gathered(build: Builder, a: Any, b: Any) -> Node | None:
    """Each vector has its own matrix, as when transformers picks a token's experts by index.

    A reduction reads the matrices where they lie. A product would need a copy of them.
    """
    if value(a).dim() != 3 or not (dtype := value(a).dtype).is_floating_point:
        return None
    if settings.current().batch_invariant:  # Inductor orders a sum by its sizes
        return None
    for matrices, vectors, axis in ((a, b, 2), (b, a, 1)):
        if _is_picked(matrices) and same([value(vectors).shape[axis]], [1]):
            wide = torch.promote_types(dtype, torch.float32)
            factors = (matrices, build(aten.permute.default, vectors, [0, 2, 1]))
            terms = build(aten.mul.Tensor, *(build.converted(factor, wide) for factor in factors))
            return build.converted(build(aten.sum.dim_IntList, terms, [axis], True), dtype)
    return None


def _is_picked(node: Any) -> bool:
    while is_call(node, *VIEWS):
        node = node.args[0]
    return is_call(node, aten.index.Tensor)
