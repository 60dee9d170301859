"""Picks each sequence's next token, with operations that a CUDA graph can hold."""

from collections.abc import Hashable
from typing import Any

import torch
import transformers
from torch import Tensor

from tilewright._decoding.request import require
from tilewright._decoding.state import State, argmax

# These run as transformers has written them: they never wait for the GPU or ask for the length.
REPLAYABLE = (
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
)
PLAIN_VALUES = (type(None), bool, int, float)
BAN = "ban"  # stands for the processors that forbid an end token before some length


class Sampler:
    def __init__(self, processors: Any, samples: bool, prompts: Tensor) -> None:
        self._samples = samples
        self._skipped: Tensor | None = None  # of each prompt's first tokens, by a penalty
        self._steps: list[Any] = []
        self.bans: list[tuple[Tensor, int]] = []  # tokens, and the length that they must wait for
        for processor in processors:
            name, ban = type(processor).__name__, _ban_of(processor)
            if type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
                self._steps.append(self._over_all_places(processor, prompts))
            elif ban is None:
                require(_is_replayable(processor), f"it uses {name}")
                self._steps.append(processor)
            else:
                if self._steps[-1:] != [BAN]:
                    require(not self.bans, f"its {name} is out of the usual order")
                    self._steps.append(BAN)
                self.bans.append(ban)

    @property
    def identity(self) -> Hashable:
        """Give all that a graph of `pick` has built in."""
        steps = [step if step is BAN else (type(step), *vars(step).items()) for step in self._steps]
        return self._samples, tuple[Any, ...](steps)

    def penalised(self, tokens: Tensor) -> Tensor:
        """Give the tokens that a repetition penalty counts, with the last in the others' places."""
        if self._skipped is None:
            return tokens
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return torch.where(places < self._skipped.to(tokens.device), tokens[:, -1:], tokens)

    def _over_all_places(self, penalty: Any, prompts: Tensor) -> Any:
        """Make a penalty that skips no padding, which differs from request to request."""
        skipped = penalty.prompt_ignore_length
        self._skipped = torch.as_tensor(0 if skipped is None else skipped).view(-1, 1)
        is_first = type(penalty) not in map(type, self._steps)
        is_usual = is_first and int(self._skipped.max()) < prompts.shape[1]
        require(is_usual, "it has a repetition penalty that is not the usual one")
        return type(penalty)(penalty.penalty)

    def pick(self, state: State) -> None:
        """Replace the state's own pick, unless that is the one wanted."""
        if not self._samples and self._steps in ([], [BAN]):
            return
        scores = state.scores
        for step in self._steps:
            scores = state.without_banned(scores) if step is BAN else step(state.tokens, scores)
        if self._samples:
            state.picked.copy_(torch.multinomial(scores.softmax(-1), 1)[:, 0])
        else:
            state.picked.copy_(argmax(scores))


def _is_replayable(processor: Any) -> bool:
    is_plain = all(isinstance(value, PLAIN_VALUES) for value in vars(processor).values())
    return type(processor) in REPLAYABLE and is_plain


def _ban_of(processor: Any) -> tuple[Tensor, int] | None:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return processor.eos_token_id, processor.min_length
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens
    return None
