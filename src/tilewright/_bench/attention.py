"""Races `ops.attention` against FlexAttention and masked SDPA, as four layers that share a mask."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    BlockMask,
    create_block_mask,
    create_mask,
    flex_attention,
)
from torch.nn.functional import scaled_dot_product_attention

from tilewright import ops
from tilewright._bench.fresh import captured, largest_error
from tilewright._bench.kernels import Row, records
from tilewright._gpu.race import race

LAYERS = 4
SIZES = ("batch", "heads", "kv_heads", "queries", "keys", "head_dim")

Shape = dict[str, str]
Rule = Callable[..., Tensor]  # says whether a sequence's head's query sees a key
Step = Callable[[], list[Tensor]]


def shapes() -> list[Shape]:
    return records("attention")


def masked_attention(where: torch.device) -> Iterator[Row]:
    for shape in shapes():
        torch.compiler.reset()
        yield race_steps(shape, steps_for(shape, where), where)


def race_steps(shape: Shape, steps: dict[str, Step], where: torch.device) -> Row:
    results = {side: [each.float() for each in step()] for side, step in steps.items()}
    ours, flex = (largest_error(results[side], results["sdpa"]) for side in ("ours", "flex"))
    del results
    graphs = {side: captured(step) for side, step in steps.items()}
    times_us = race({side: graph.replay for side, graph in graphs.items()}, where)
    sizes = "x".join(shape[name] for name in SIZES)
    return {
        "shape": f"{shape['mask']} {sizes}" + ", with gradients" * (shape["backward"] == "yes"),
        "layer_us": times_us["ours"] / LAYERS,
        "over_flex_speed": times_us["flex"] / times_us["ours"],
        "over_sdpa_speed": times_us["sdpa"] / times_us["ours"],
        "over_faster_speed": min(times_us["flex"], times_us["sdpa"]) / times_us["ours"],
        "difference": f"{ours:.1e}",
        "flex_difference": f"{flex:.1e}",
    }


def steps_for(shape: Shape, where: torch.device) -> dict[str, Step]:
    """Make each side's step. FlexAttention has the mask's rule, and the others have the mask."""
    batch, heads, key_heads, queries, keys, width = (int(shape[name]) for name in SIZES)
    trains, rule = shape["backward"] == "yes", rule_of(shape, where)
    sequences = 1 if "window" in shape["mask"] else batch
    mask = create_mask(rule, sequences, 1, queries, keys, where).contiguous()

    def drawn(count: int, tokens: int) -> Tensor:
        """A cache keeps each head's tokens together, and a projection each token's heads."""
        made = torch.randn(batch, tokens, count, width, device=where).bfloat16().transpose(1, 2)
        return (made.contiguous() if "cache" in shape["mask"] else made).requires_grad_(trains)

    sides = ((heads, queries), (key_heads, keys), (key_heads, keys))
    layers = [[drawn(*side) for side in sides] for _ in range(LAYERS)]
    grads = [drawn(heads, queries).detach().transpose(1, 2) for _ in layers]

    def ours() -> list[Tensor]:
        return [ops.attention(q, k, v, mask) for q, k, v in layers]

    def flex(blocks: BlockMask) -> list[Any]:
        return [flex_attention(q, k, v, block_mask=blocks, enable_gqa=True) for q, k, v in layers]

    def sdpa() -> list[Tensor]:
        added = grads[0].new_full(mask.shape, -torch.inf).masked_fill_(mask, 0)
        return [scaled_dot_product_attention(q, k, v, added, enable_gqa=True) for q, k, v in layers]

    def step(forward: Step) -> list[Tensor]:
        outs = forward()
        if "left" in shape["mask"]:  # where the sides differ on the rows that see nothing
            outs = [out[:, -1:] for out in outs]
        leaves = [each for layer in layers for each in layer]
        gradients = torch.autograd.grad(outs, leaves, grads) if trains else ()
        return [*(out.detach() for out in outs), *gradients]

    def by_token(attend: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        """Give the results as a model's next projection takes them."""
        return lambda *given: [out.transpose(1, 2) for out in attend(*given)]

    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    # The block mask is compiled by itself, as FlexAttention's manual has it.
    blocks = partial(compiled(create_block_mask), rule, sequences, None, queries, keys, where)
    with_blocks = compiled(by_token(flex))
    forwards: dict[str, Step] = {
        "ours": compiled(by_token(ours), backend="tilewright"),
        "flex": lambda: with_blocks(blocks()),
        "sdpa": by_token(sdpa),
    }
    return {side: partial(step, forward) for side, forward in forwards.items()}


def rule_of(shape: Shape, where: torch.device) -> Rule:
    kind, (batch, _, _, queries, keys, _) = shape["mask"], (int(shape[name]) for name in SIZES)
    numbers = [int(number) for number in re.findall(r"\d+", shape["detail"])]
    lengths = torch.linspace(numbers[0], numbers[-1], batch, device=where).int()
    if kind == "causal_packed":
        positions = packed_positions(batch, keys, *numbers).to(where)
        documents = (positions == 0).cumsum(1, dtype=torch.int32)
        return lambda b, _, q, k: (k <= q) & (documents[b, q] == documents[b, k])
    before = lengths - int(queries == 1)  # the places of a cache that are filled before this call
    rules: dict[str, Rule] = {
        "causal_padded_right": lambda b, _, q, k: (k <= q) & (k < lengths[b]),
        "causal_padded_left": lambda b, _, q, k: (k <= q) & (k >= keys - lengths[b]),
        "causal_window": lambda b, _, q, k: (k <= q) & (q - k < numbers[0]),
        "padded": lambda b, _, q, k: k < lengths[b],
        "static_cache": lambda b, _, q, k: k <= q + before[b],
    }
    return rules[kind]


def packed_positions(batch: int, tokens: int, shortest: int, longest: int) -> Tensor:
    """Fill rows with documents of seeded lengths, and give each token's place in its own."""
    draw, rows = Random(0), []
    for _ in range(batch):
        lengths = [draw.randint(shortest, longest) for _ in range(tokens // shortest + 1)]
        rows.append([place for length in lengths for place in range(length)][:tokens])
    return torch.tensor(rows)
