"""Weight-only layers that read one input keep their weights side by side, in one tensor.

Each still multiplies by its own columns. The backend sees that these adjoin, and makes one launch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tilewright._models.layers import BUFFERS, Quantised, QuantisedLinear

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
ALIGNMENT = 16  # columns, so that each layer's first is as aligned as a tensor of its own


def join_siblings(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for names in SIBLINGS:
            layers: list[Any] = [getattr(parent, name, None) for name in names]
            if all(isinstance(layer, QuantisedLinear) for layer in layers) and _match(layers):
                _join(layers)


def _match(layers: Sequence[QuantisedLinear]) -> bool:
    def form(layer: QuantisedLinear) -> Any:
        order = None if layer.order is None else layer.order.tolist()
        types = layer.scale.dtype, None if layer.zero is None else layer.zero.dtype
        return layer.scheme, layer.in_features, layer.values.device, order, types

    return all(
        form(layer) == form(layers[0])
        and layer.scheme.activations is None
        and layer.scale.shape[1] == layer.out_features
        and layer.out_features % ALIGNMENT == 0
        for layer in layers
    )


def _join(layers: Sequence[QuantisedLinear]) -> None:
    first, start = layers[0], 0
    with torch.device("meta"):
        joined = Quantised(first.scheme, first.in_features, sum(x.out_features for x in layers))
    buffers = {name: getattr(first, name) for name in BUFFERS}
    for name, axis in {"values": int(first.scheme.bits == 4), "scale": 1, "zero": 1}.items():
        if buffers[name] is not None:
            buffers[name] = torch.cat([getattr(layer, name) for layer in layers], axis)
    joined.fill(buffers)
    for layer in layers:
        layer.fill(dict.fromkeys(BUFFERS))
        layer.joined, layer.start = joined, start
        start += layer.out_features
