"""A `Layer` runs the engine's kernel for both projections, on random data, by any config.

Sorting, quantising, the activation and the final sum are left out: no config changes their time
by much. So each projection has an input of its own.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewright._core.columns import cdiv
from tilewright._engines.engines import Engine
from tilewright._engines.experts import Experts
from tilewright._engines.routing import Assignment, route
from tilewright._engines.space import Config


class Scaled(NamedTuple):
    values: Tensor
    scales: Tensor | None  # for fp8


class Layer:
    def __init__(self, engine: Engine, experts: Experts, tokens: int, where: torch.device) -> None:
        self._engine, self._experts, self._where = engine, experts, where
        self._weights = _weights(experts, where)
        self._choices = route(experts, tokens).to(where)
        self._shares = torch.rand(self._choices.shape, device=where)
        self._assignments: dict[int, Assignment] = {}
        self._inputs = [
            _activations(experts, tokens, experts.hidden, where),
            _activations(experts, self._choices.numel(), experts.width, where),
        ]
        # Rows for other ranks' experts are never written.
        self._outputs = [
            self._zeros(*self._choices.shape, w.values.shape[1]) for w in self._weights
        ]
        self._sorted: dict[int, tuple[Tensor, Scaled]] = {}

    def __call__(self, config: Config) -> list[Tensor]:
        """The config may have another under "down", for that projection."""
        up = {name: value for name, value in config.items() if name != "down"}
        down = dict(config.get("down", up))
        if (block := up["BLOCK_SIZE_M"]) not in self._assignments:
            self._assignments[block] = self._engine.assignment(self._experts, self._choices, up)
        places = self._assignments[block].sorted_token_ids
        if self._engine.name == "sglang":
            up_tma, is_sorted = (bool(c.pop("USE_TMA", False)) for c in (up, down))
            first = {"b_use_tma": up_tma, "c_sorted": is_sorted}
            second = {"a_use_tma": is_sorted, "b_use_tma": is_sorted}
        else:  # whose launcher reads USE_TMA itself, and whose down config is for sorted rows alone
            is_sorted = "down" in config and places is not None
            first, second = {"C_is_sorted": is_sorted}, {"A_is_sorted": is_sorted}
            down = down if is_sorted else up
        middle, inner = self._outputs[0], self._inputs[1]
        if is_sorted and places is not None:
            middle, inner = self._in_sorted_order(len(places))
        try:
            self._project(0, self._inputs[0], middle, up, **first)
        finally:  # if `tune` cuts the first short, the second compiles beside it
            self._project(1, inner, self._outputs[1], down, **second)
        return [middle, self._outputs[1]]

    def reference(self) -> list[Tensor]:
        results = [torch.zeros_like(out).flatten(0, 1) for out in self._outputs]
        inputs, block = [], self._experts.block
        for given in self._inputs:
            inputs.append(_widened(given, block and (1, block[1])))
        for expert in self._choices.unique().tolist():
            if expert < self._experts.count:
                pairs = (self._choices.flatten() == expert).nonzero().flatten()
                up, down = (_widened(_of_expert(w, expert), block) for w in self._weights)
                first = inputs[0][pairs // self._experts.chosen] @ up.T
                second = inputs[1][pairs] @ down.T * self._shares.flatten()[pairs, None]
                for result, rows in zip(results, (first, second), strict=True):
                    result[pairs] = rows.to(result.dtype)
        return [result.view_as(out) for result, out in zip(results, self._outputs, strict=True)]

    def _project(self, index: int, a: Scaled, out: Tensor, config: Config, **more: Any) -> None:
        experts, b = self._experts, self._weights[index]
        self._engine.launch(
            A=a.values,
            A_scale=a.scales,
            B=b.values,
            B_scale=b.scales,
            C=out,
            config=config,
            topk_ids=self._choices,
            topk_weights=self._shares,
            top_k=1 if index else experts.chosen,
            mul_routed_weight=bool(index),
            compute_type=tl.float16 if out.dtype == torch.float16 else tl.bfloat16,
            use_fp8_w8a8=experts.is_fp8,
            per_channel_quant=experts.dtype == "fp8_channel",
            block_shape=experts.block and list(experts.block),
            filter_expert=experts.count < experts.total,
            **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
            **dict.fromkeys(("bias", "B_zp")),
            **self._assignments[config["BLOCK_SIZE_M"]]._asdict(),
            **more,
        )

    def _in_sorted_order(self, rows: int) -> tuple[Tensor, Scaled]:
        """For TMA, the rows between the projections are kept sorted, with their padding."""
        if rows not in self._sorted:
            inner = _activations(self._experts, rows, self._experts.width, self._where)
            middle = self._zeros(rows, self._experts.up_width)
            self._sorted[rows] = (middle[:, None] if self._engine.name == "vllm" else middle), inner
        return self._sorted[rows]

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=_compute_type(self._experts), device=self._where)


def needed_bytes(experts: Experts, tokens: int) -> int:
    """The search keeps several copies of the outputs, and the reference one expert in fp32."""
    each = experts.hidden * (experts.up_width + experts.width)
    outputs = 2 * tokens * experts.chosen * (experts.up_width + experts.hidden)
    return each * (experts.count * (1 if experts.is_fp8 else 2) + 8) + 8 * outputs


def _compute_type(experts: Experts) -> torch.dtype:
    return torch.float16 if experts.dtype == "fp16" else torch.bfloat16


@lru_cache(maxsize=1)  # every batch size uses them
def _weights(experts: Experts, where: torch.device) -> list[Scaled]:
    weights = []
    for n, k in ((experts.up_width, experts.hidden), (experts.hidden, experts.width)):
        values = torch.empty(experts.count, n, k, dtype=_element_type(experts), device=where)
        for one in values:
            one.copy_(torch.randn(n, k, device=where) * (1 if experts.is_fp8 else k**-0.5))
        shape: tuple[int, ...] = (n, 1) if experts.dtype == "fp8_channel" else ()
        if experts.block:
            shape = (cdiv(n, experts.block[0]), cdiv(k, experts.block[1]))
        scales = (0.5 + torch.rand(experts.count, *shape, device=where)) * k**-0.5
        weights.append(Scaled(values, scales if experts.is_fp8 else None))
    return weights


def _activations(experts: Experts, rows: int, k: int, where: torch.device) -> Scaled:
    values = torch.randn(rows, k, device=where).to(_element_type(experts))
    if not experts.is_fp8:
        return Scaled(values, None)
    shape: tuple[int, ...] = (rows, 1) if experts.dtype == "fp8_channel" else (1,)
    if experts.block:
        shape = (rows, cdiv(k, experts.block[1]))
    scales = 0.5 + torch.rand(shape, device=where)
    values.scales = scales  # type: ignore[attr-defined]  # for the stand-ins of the quantisers
    return Scaled(values, scales)


def _element_type(experts: Experts) -> torch.dtype:
    return torch.float8_e4m3fn if experts.is_fp8 else _compute_type(experts)


def _of_expert(weight: Scaled, expert: int) -> Scaled:
    return Scaled(weight.values[expert], None if weight.scales is None else weight.scales[expert])


def _widened(matrix: Scaled, block: tuple[int, int] | None) -> Tensor:
    values, scales = matrix.values.float(), matrix.scales
    if scales is None:
        return values
    for axis, size in enumerate(block or ()):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
    return values * scales
