"""Tokens choose experts, and are sorted into blocks of one expert each, as the kernel needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._core.columns import cdiv
from tilewright._engines.experts import Experts


class Assignment(NamedTuple):
    """The names are those of the engines' launchers."""

    sorted_token_ids: Tensor | None  # places among the choices; padding is one past the last
    expert_ids: Tensor  # for each block
    num_tokens_post_padded: Tensor


def route(experts: Experts, tokens: int) -> Tensor:
    """Each token's choices are uniform, and the same in every run."""
    scores = torch.rand(tokens, experts.total, generator=torch.Generator().manual_seed(tokens))
    scores[:, experts.count - experts.shared : experts.count] = 2
    # In a small batch this rank might get no token, and then there would be nothing to time.
    scores[0, 0] += experts.count < experts.total
    return scores.topk(experts.chosen).indices.int()


def assign(choices: Tensor, block: int, local: int, room: int) -> Assignment:
    """Experts from `local` on are other ranks'. The `room` for places decides the kernel's grid."""
    experts = choices.flatten().cpu().long()
    counts = torch.bincount(experts, minlength=local)[:local]
    blocks = (counts + block - 1) // block
    places = experts.argsort(stable=True)[: int(counts.sum())]
    padding = blocks * block - counts
    sorted_ids = torch.full((room,), len(experts))
    sorted_ids[torch.arange(len(places)) + (padding.cumsum(0) - padding)[experts[places]]] = places
    expert_ids = torch.full((cdiv(room, block),), -1)
    expert_ids[: int(blocks.sum())] = torch.repeat_interleave(blocks)
    parts = (sorted_ids, expert_ids, blocks.sum()[None] * block)
    return Assignment(*(part.to(choices.device, torch.int32) for part in parts))
