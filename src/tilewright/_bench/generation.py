"""Times transformers' `generate` on all of Llama-3.2-1B, by the wall clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from random import Random
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import tilewright
from tilewright._bench import language_models
from tilewright._bench.fresh import require, wall_s
from tilewright._bench.kernels import Row
from tilewright._bench.whole_models import Ask, asking, process_for

MODEL, LAYERS = "Llama-3.2-1B", 16
PROMPT, NEW_TOKENS = 32, 256
CAPACITY = 512  # that `decode` takes for those
REQUESTS, LONGEST_PROMPT, TOKENS_A_REQUEST = 20, 512, 64
# Dynamo compiles for the first length, and again for any length. A graph is recorded in the next.
WARM_UP_PROMPTS = (8, 16, 24)
ROUNDS = 3


def compiled_generate(where: torch.device) -> Iterator[Row]:
    """Race `generate` with a static cache under each compiler, on requests of different lengths."""
    with _both_sides() as sides:
        yield race_requests(*sides)


def decode(where: torch.device) -> Iterator[Row]:
    for batch in (1, 8):
        with _both_sides() as (ours, theirs):
            yield race_decode(batch, ours, theirs) | ours("count_same_tokens", batch).result()


def race_requests(ours: Ask, theirs: Ask) -> Row:
    for length in WARM_UP_PROMPTS:
        for started in [ask("compiled_s", 1, length, TOKENS_A_REQUEST) for ask in (ours, theirs)]:
            started.result()
    speeds = []
    for turn, length in enumerate(Random(0).sample(range(32, LONGEST_PROMPT), REQUESTS)):
        order = (ours, theirs)[:: -1 if turn % 2 else 1]
        times_s = {ask: ask("compiled_s", 1, length, TOKENS_A_REQUEST).result() for ask in order}
        speeds.append(times_s[theirs] / times_s[ours])
    figures = {"mean_speed": geometric_mean(speeds), "least_speed": min(speeds)}
    return {"model": MODEL, **figures, "slower_requests": sum(speed < 1 for speed in speeds)}


def race_decode(batch: int, ours: Ask, theirs: Ask) -> Row:
    ways = {
        "decode": partial(ours, "decode_s", batch),
        "bare_loop": partial(ours, "bare_loop_s", batch),
        "compiled": partial(ours, "compiled_s", batch, PROMPT, NEW_TOKENS, CAPACITY),
        "peer": partial(theirs, "compiled_s", batch, PROMPT, NEW_TOKENS),
    }
    first_s, *_ = (started.result() for started in [way() for way in ways.values()])
    rounds = [{name: way().result() for name, way in ways.items()} for _ in range(1 + ROUNDS)][1:]
    rates = {name: batch * NEW_TOKENS / median(times[name] for times in rounds) for name in ways}
    return {
        "batch": batch,
        "first_s": first_s,
        **{f"{name}_tokens_a_second": round(rate) for name, rate in rates.items()},
        "over_peer_speed": rates["decode"] / rates["peer"],
        "over_bare_loop_speed": rates["decode"] / rates["bare_loop"],
    }


@contextmanager
def _both_sides() -> Iterator[tuple[Ask, Ask]]:
    require("transformers", "transformers")
    with (
        TemporaryDirectory() as empty,
        process_for("tilewright", Path(empty, "ours")) as ours,
        process_for("default", Path(empty, "theirs")) as theirs,
    ):
        yield asking(ours, answer, "tilewright"), asking(theirs, answer, "inductor")


class Generator:
    """Holds the model under one compiler, in a process of its own."""

    def __init__(self, backend: str) -> None:
        from transformers import CompileConfig, LlamaForCausalLM

        torch.manual_seed(0)
        config = language_models.config_of(MODEL, num_hidden_layers=LAYERS)
        with torch.device("cuda"):
            self._model = LlamaForCausalLM(config).bfloat16().eval()
        self._compiled = {
            "cache_implementation": "static",
            "compile_config": CompileConfig(backend=backend),
        }
        self._bare_loops: dict[int, Callable[[], None]] = {}

    def compiled_s(self, batch: int, length: int, count: int, capacity: int = 0) -> float:
        options = self._compiled | ({"max_cache_len": capacity} if capacity else {})
        return wall_s(partial(self._generate, self._words(batch, length), count, **options), ())

    def decode_s(self, batch: int) -> float:
        words = self._words(batch, PROMPT)
        return wall_s(
            partial(self._generate, custom_generate=tilewright.decode), (words, NEW_TOKENS)
        )

    def count_same_tokens(self, batch: int) -> dict[str, int]:
        """Count the steps until transformers' loop first differs from `decode`, and from itself.

        All get one length of cache, as attention's kernel may depend on that.
        """
        options = self._compiled | {"max_cache_len": CAPACITY}
        generate = partial(self._generate, self._words(batch, PROMPT), NEW_TOKENS, **options)
        expected = generate()

        def count(tokens: Tensor) -> int:
            return int((tokens == expected).all(0)[PROMPT:].cumprod(0).sum())

        decoded = generate(custom_generate=tilewright.decode)
        return {"same_tokens": count(decoded), "same_as_itself": count(generate())}

    def bare_loop_s(self, batch: int) -> float:
        """Time the steps alone, as one graph of the model and an argmax, with no prompt to read."""
        if batch not in self._bare_loops:
            self._bare_loops[batch] = self._bare_loop(batch)
        return wall_s(self._bare_loops[batch], ())

    @torch.no_grad()
    def _bare_loop(self, batch: int) -> Callable[[], None]:
        from transformers import StaticCache

        model, words = self._model, self._words(batch, 1)
        kept = StaticCache(config=model.config, max_cache_len=PROMPT + NEW_TOKENS)
        model(self._words(batch, PROMPT), past_key_values=kept)

        @torch.compile(backend="tilewright", fullgraph=True, dynamic=False)
        def step() -> None:
            words.copy_(model(words, past_key_values=kept).logits.argmax(-1))

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()

        def loop() -> None:
            for layer in kept.layers:
                layer.cumulative_length.fill_(PROMPT)
            for _ in range(NEW_TOKENS):
                graph.replay()

        return loop

    def _words(self, batch: int, length: int) -> Tensor:
        return torch.randint(self._model.config.vocab_size, (batch, length), device="cuda")

    def _generate(self, words: Tensor, count: int, **options: Any) -> Any:
        lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        mask = torch.ones_like(words)
        return self._model.generate(words, attention_mask=mask, **lengths, **options)


_generator = cache(Generator)


def answer(backend: str, method: str, *args: Any) -> Any:
    return getattr(_generator(backend), method)(*args)
