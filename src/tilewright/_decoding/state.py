"""The tensors that a replayed step reads and writes. They stay at their addresses."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from tilewright._decoding.request import Request, require
from tilewright._torch.symbolic import let_vary

MAX_GROUP = 256  # of words, in the first round of an argmax


class _Layer(StaticLayer):  # type: ignore[misc]
    """Takes its length from its keys, so that one compiled step serves every capacity."""

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return (self.keys.shape[2] if self.is_initialized else self.max_cache_len), 0


class State:
    """Holds `batch` sequences of up to `capacity` tokens, of which `length` are there."""

    def __init__(self, model: Any, request: Request, batch: int, capacity: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=model.device)

        self.cache_name = request.cache_name
        self.cache = Cache(layers=[_Layer(capacity) for _ in range(request.layer_count)])
        self.tokens = zeros(batch, capacity)
        self.mask = ~zeros(batch, capacity, dtype=torch.bool)  # hides padding, and not the future
        self.length = zeros()
        self.positions = zeros(batch, 1)  # of the next tokens
        self.picked, self.pad_token = zeros(batch), zeros()
        self.is_running = zeros(batch, dtype=torch.bool)
        self.report = zeros(batch + 1)  # the last tokens, and whether any sequence goes on

        self.scores = self._logits(model, self.picked).float().contiguous()  # fills the cache too
        words = self.scores.shape[1]
        self.is_end = zeros(words, dtype=torch.bool)
        self.banned_until = zeros(words)  # a length, for each word

        layers = self.cache.layers
        require(all(layer.is_initialized for layer in layers), "some layers have no cache")

    def let_capacity_vary(self) -> None:
        """Have the step compiled for any capacity, which makes it a few percent slower."""
        for tensor, axis in self._along_capacity():
            let_vary(tensor, axis)

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)

    def step(self, model: Any) -> None:
        """Append the picked tokens, and compute the scores of the next. This is compiled."""
        for tensor, axis in self._along_capacity():  # which gives them all one symbol
            require(tensor.shape[axis] == self.mask.shape[1], "its layers differ in length")
        tokens = torch.where(self.is_running, self.picked, self.pad_token)
        self.is_running.logical_and_(~self.is_end[tokens])
        self.report.copy_(torch.cat([tokens, self.is_running.any()[None]]))
        self.tokens.index_copy_(1, self.length[None], tokens[:, None])
        self.scores.copy_(self._logits(model, tokens))
        self.length.add_(1)
        self.positions.add_(1)
        self.pick_greedily()

    def pick_greedily(self) -> None:
        """Pick the best token that is not banned. Inside the step, Inductor can fuse this."""
        self.picked.copy_(argmax(self.without_banned(self.scores)))

    def without_banned(self, scores: Tensor) -> Tensor:
        return torch.where(self.banned_until > self.length, -torch.inf, scores)

    def rewind(self) -> None:
        """Make a step safe, whatever the last request has left."""
        for tensor in (self.length, self.positions, self.scores, self.banned_until):
            tensor.zero_()
        for layer in self.cache.layers:
            layer.cumulative_length.zero_()

    def load_rules(self, request: Request, bans: Iterable[tuple[Tensor, int]]) -> None:
        words = torch.arange(len(self.is_end), device=self.is_end.device)
        self.is_end.zero_()
        for token in request.end_tokens:
            self.is_end |= words == token
        self.pad_token.fill_(request.pad_token)
        self.banned_until.zero_()
        for tokens, length in bans:
            is_banned = (words[:, None] == tokens.to(words.device).flatten()).any(1)
            torch.maximum(self.banned_until, is_banned * length, out=self.banned_until)

    def load_sequences(self, tokens: Tensor, prompts_mask: Tensor | None, cache: Any) -> None:
        """Go on from these tokens, all of which are in the cache."""
        length = tokens.shape[1]
        self.length.fill_(length)
        self.tokens[:, :length] = tokens
        self.tokens[:, length:] = tokens[:, -1:]  # which a repetition penalty has seen already
        self.mask.fill_(True)
        if prompts_mask is not None:
            self.mask[:, : prompts_mask.shape[1]] = prompts_mask
        for ours, theirs in zip(self.cache.layers, cache.layers, strict=True):
            kept = min(length, theirs.keys.shape[2])  # a layer with a window keeps only the last
            for target, source in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
                target.zero_()  # a mask does not hide a NaN of an earlier request's
                target[:, :, length - kept : length] = source[:, :, :kept]
            ours.cumulative_length.fill_(length)

    def store_cache(self, cache: Any, start: int, end: int) -> None:
        """Append the keys and values of some places to the caller's cache."""
        if start < end:
            for index, layer in enumerate(self.cache.layers):
                cache.update(layer.keys[:, :, start:end], layer.values[:, :, start:end], index)

    def _along_capacity(self) -> list[tuple[Tensor, int]]:
        cached = [(each, 2) for layer in self.cache.layers for each in (layer.keys, layer.values)]
        return [(self.mask, 1), (self.tokens, 1), *cached]

    def _logits(self, model: Any, tokens: Tensor) -> Tensor:
        inputs = {"attention_mask": self.mask, "position_ids": self.positions, "use_cache": True}
        inputs[self.cache_name] = self.cache
        logits: Tensor = model(input_ids=tokens[:, None], return_dict=True, **inputs).logits
        return logits[:, -1]


def argmax(scores: Tensor) -> Tensor:
    """Find each row's first maximum in two rounds, as PyTorch gives a whole row to one SM."""
    width = math.gcd(scores.shape[1], MAX_GROUP)
    maxima, places = scores.unflatten(1, (-1, width)).max(2)
    group = maxima.argmax(1)
    return torch.add(places.gather(1, group[:, None])[:, 0], group, alpha=width)
