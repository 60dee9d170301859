"""Replays the steps of one request. The host stays a step behind, so the GPU never waits for it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tilewright._decoding.request import Request
from tilewright._decoding.sampler import Sampler
from tilewright._decoding.stepper import Replay, Stepper, Steppers

# Attention reads a state's whole capacity, so that starts small and is doubled when it is full.
MIN_CAPACITY = 256
MIN_ROOM = 256  # for new tokens, if the request may need so many
STEPS_AHEAD = 1


class Loop:
    """Making one compiles and captures, and leaves the request as it was."""

    def __init__(
        self, model: Any, steppers: Steppers, request: Request, sampler: Sampler, prompts: Tensor
    ) -> None:
        self._model, self._steppers = model, steppers
        self._request, self._sampler, self._prompts = request, sampler, prompts
        self._stepper, self._replay = self._prepare(prompts.shape[1])

    def run(self, logits: Tensor, streamer: Any) -> Tensor:
        """Go on from the prompts' last logits, and give the whole sequences."""
        request, tokens = self._request, self._prompts.to(logits.device)
        carried = logits, request.last_positions + 1, torch.ones_like(tokens[:, 0])
        while True:
            state, start = self._stepper.state, tokens.shape[1]
            with _outside_inference_mode():
                state.load_rules(request, self._sampler.bans)
                state.load_sequences(self._sampler.penalised(tokens), request.mask, request.cache)
                targets = (state.scores, state.positions, state.is_running)
                for target, source in zip(targets, carried, strict=True):
                    target.copy_(source)
                state.pick_greedily()
                room = min(state.tokens.shape[1], request.max_length) - start
                steps, have_ended = self._take_steps(room, streamer)
            tokens = torch.cat([tokens, state.tokens[:, start : start + steps]], 1)
            is_last = have_ended or start + steps == request.max_length
            # As transformers leaves it, the cache lacks the last token.
            state.store_cache(request.cache, start, start + steps - is_last)
            self._steppers.give_back(self._model, self._stepper)
            if is_last:
                if tokens.is_cuda:  # the next request may come on another stream
                    torch.cuda.current_stream(tokens.device).synchronize()
                return tokens.to(self._prompts.device)
            carried = state.scores, state.positions, state.is_running
            self._stepper, self._replay = self._prepare(start + steps)

    def _prepare(self, length: int) -> tuple[Stepper, Replay]:
        needed = max(min(length + MIN_ROOM, self._request.max_length), MIN_CAPACITY)
        capacity = 1 << (needed - 1).bit_length()
        with _outside_inference_mode():
            stepper = self._steppers.take(self._model, self._request, len(self._prompts), capacity)
            return stepper, stepper.prepare(self._model, self._sampler)

    def _take_steps(self, most: int, streamer: Any) -> tuple[int, bool]:
        """Count the steps until every sequence has ended, and say whether they have."""
        reports, started = _Reports(self._stepper.state.report), 0
        for step in range(most):
            while started < min(step + 1 + STEPS_AHEAD, most):
                self._replay()
                reports.send()
                started += 1
            *tokens, goes_on = reports.receive()
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))
            if not goes_on:
                return step + 1, True
        return most, False


class _Reports:
    """Carries each step's report to the host, which waits for that step alone."""

    def __init__(self, report: Tensor) -> None:
        self._report = report
        self._on_the_way: deque[tuple[Tensor, Any]] = deque()

    def send(self) -> None:
        copy, event = self._report.to("cpu", non_blocking=True, copy=True), None
        if self._report.is_cuda:
            event = torch.cuda.current_stream(self._report.device).record_event()
        self._on_the_way.append((copy, event))

    def receive(self) -> list[int]:
        copy, event = self._on_the_way.popleft()
        if event is not None:
            event.synchronize()
        return copy.tolist()


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """A state outlives the request, and the next may not be in the same mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield
