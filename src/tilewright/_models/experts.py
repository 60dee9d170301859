"""`QuantisedExperts` stand in for the experts of one of transformers' layers."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tilewright import ops
from tilewright._core import settings
from tilewright._models.layers import BUFFERS, Buffers, Quantised
from tilewright._models.schemes import Scheme


class Projection(Quantised):
    """One projection of every expert. Each buffer has a leading [experts]."""

    def fill_with(self, experts: Sequence[Buffers]) -> None:
        orders = [expert["order"] for expert in experts]
        if any(order is not None for order in orders):
            plain = torch.arange(self.in_features, dtype=torch.int32, device=self.values.device)
            for expert, order in zip(experts, orders, strict=True):
                expert["order"] = plain if order is None else order
        parts: Any = {name: [expert[name] for expert in experts] for name in BUFFERS}
        self.fill({n: None if each[0] is None else torch.stack(each) for n, each in parts.items()})

    def forward(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
        """The rows are sorted by their `owners`, and each expert's end at one of `ends`."""
        if self.scheme.activations:
            args, kwargs = self.grouped_call(rows, owners, ends)
            return ops.grouped_mm(*args, **kwargs)
        x = self._sixteen_bit(rows if self.order is None else rows.gather(1, self.order[owners]))
        weights = (self._matrices(), self.scale, self.zero)
        result: Tensor = _expert_by_expert(x, ends, *weights, self.scheme.group)
        return result.to(rows.dtype)

    def grouped_call(
        self, rows: Tensor, owners: Tensor, ends: Tensor
    ) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
        static_scale = None if self.input_scale is None else self.input_scale[owners, None]
        x, scale = self._quantise(rows, static_scale)
        options = {"scale_a": scale, "scale_b": self.scale, "out_dtype": rows.dtype}
        return (x, self._matrices(), ends), options


class QuantisedExperts(nn.Module):
    def __init__(
        self, scheme: Scheme, count: int, hidden: int, width: int, gate: Callable[[Tensor], Tensor]
    ) -> None:
        """`gate` makes the down projection's input of the gate's and up projection's results."""
        super().__init__()
        self.num_experts, self._gate = count, gate
        self.gate_up = Projection(scheme, hidden, 2 * width, count)
        self.down = Projection(scheme, width, hidden, count)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        owners, places = top_k_index.flatten().sort(stable=True)
        experts = torch.arange(self.num_experts, device=owners.device, dtype=owners.dtype)
        ends = torch.searchsorted(owners, experts, right=True, out_int32=True)
        # A choice past the last expert means none, and its rows come out as zeros.
        owners = owners.clamp(max=self.num_experts - 1)
        rows = hidden_states[places // top_k_index.shape[1]]
        rows = self.down(self._gate(self.gate_up(rows, owners, ends)), owners, ends)
        chosen = torch.empty_like(rows).index_copy(0, places, rows).unflatten(0, top_k_index.shape)
        return torch.sum(chosen * top_k_weights[..., None], 1).to(hidden_states.dtype)


# An operator, so that a graph can hold it although it reads `ends` on the host.
@torch.library.custom_op(
    "tilewright::_expert_by_expert", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _expert_by_expert(
    x: Tensor, ends: Tensor, values: Tensor, scale: Tensor, zero: Tensor | None, group: int | None
) -> Tensor:
    result = x.new_zeros(len(x), values.shape[2])
    with settings.overriding(varying="m"):  # each expert has another number of rows
        for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if start < end:
                options: Any = {"zero": None if zero is None else zero[expert], "group_size": group}
                product = ops.mixed_mm(x[start:end], values[expert], scale[expert], **options)
                result[start:end] = product
    return result


@_expert_by_expert.register_fake
def _(x: Tensor, ends: Tensor, values: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], values.shape[2])
