"""A model goes through the recipe for a service, each step in a new process with empty caches."""

import copy
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import geometric_mean, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import torch

import tilewright
from tilewright._bench import language_models
from tilewright._bench.fresh import in_new_process, require, wall_s
from tilewright._bench.kernels import Row, task_here
from tilewright._cases.cases import Case
from tilewright._core.store import catalogue
from tilewright._gpu.probe import current_gpu
from tilewright._gpu.race import race
from tilewright._tuner.buckets import start_early

MAX_TOKENS = 4096
REQUESTS = 200
TIMED_REQUESTS, NEW_TOKENS = 40, 32
TUNED_LENGTHS = 12
# Qwen3-30B-A3B's layers.
EXPERTS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "head_dim": 128}
EXPERTS |= {"num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4}


def recipe(where: torch.device) -> Iterator[Row]:
    require("transformers", "transformers")
    for name, config in _configs().items():
        with TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            start, line = time.perf_counter(), f"--max-tokens {MAX_TOKENS} --json"
            in_new_process("tilewright", ["tune", folder, *line.split()], f"{folder}/tune")
            row: Row = {"model": name, "tune_s": time.perf_counter() - start}
            bundle = Path(folder, "tuned.jsonl")
            row["problems"] = catalogue.export(Path(folder, "tune/TILEWRIGHT_STORE"), bundle, bool)
            for step in STEPS:
                variables = {"TILEWRIGHT_MODE": "serve", "TILEWRIGHT_BUNDLE": str(bundle)}
                variables |= {"TILEWRIGHT_BUNDLE": ""} if step == "no_bundle" else {}
                row |= in_new_process(__name__, [step, folder], f"{folder}/{step}", **variables)
            yield row


def _configs() -> dict[str, Any]:
    from transformers import Qwen3MoeConfig

    llama = language_models.config_of("Llama-3.2-1B", num_hidden_layers=16, dtype="bfloat16")
    experts = Qwen3MoeConfig(**EXPERTS, num_hidden_layers=language_models.LAYERS, dtype="bfloat16")
    return {"Llama-3.2-1B": llama, "Qwen3-30B-A3B": experts}


def _requests(model: Any, count: int, seed: int) -> list[torch.Tensor]:
    draw = Random(seed)
    lengths = [draw.randint(1, MAX_TOKENS) for _ in range(count)]
    return [torch.randint(model.config.vocab_size, (1, n), device=model.device) for n in lengths]


def _generate(model: Any, words: torch.Tensor, count: int) -> Any:
    lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    return model.generate(words, attention_mask=torch.ones_like(words), do_sample=False, **lengths)


def _serve(plain: Any, is_compiled: bool) -> Row:
    """The counts are of what happens after the warm-up."""
    model, way = tilewright.convert(plain), "compiled" if is_compiled else "eager"
    if is_compiled:
        model.forward = torch.compile(model.forward, backend="tilewright")
    warm_up_s, before = wall_s(tilewright.warm_up, ()), vars(tilewright.stats())
    for words in _requests(model, REQUESTS, seed=0):
        _generate(model, words, 2)
    counts = {f"{way}_{name}": n - before[name] for name, n in vars(tilewright.stats()).items()}
    return {f"{way}_warm_up_s": warm_up_s} | counts


def _against_plain(plain: Any, name: str) -> Row:
    """Each length is new to both sides, as most of a server's are. Host time counts."""
    converted, speeds = tilewright.convert(copy.deepcopy(plain)), []
    tilewright.warm_up()
    for turn, words in enumerate(_requests(plain, 1 + TIMED_REQUESTS, seed=1)):
        order = (plain, converted)[:: -1 if turn % 2 else 1]
        times_s = {model: wall_s(_generate, (model, words, NEW_TOKENS)) for model in order}
        speeds.append(times_s[plain] / times_s[converted])
    # Going second may be an advantage, so each order has a half in every figure.
    pairs = [*map(geometric_mean, zip(speeds[1::2], speeds[2::2], strict=True))]
    lower, middle, upper = quantiles(pairs)
    return {f"{name}_speed": middle, f"{name}_quartiles": f"{lower:.3f} to {upper:.3f}"}


def _against_each_length(model: Any) -> Row:
    layers = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    weights, speeds = {layer.weight.shape: layer.weight for layer in layers}, []
    lengths = [words.numel() for words in _requests(model, TUNED_LENGTHS, seed=0)]
    with tilewright.settings(mode="tune"):
        for length, shape in product(lengths, weights):
            start_early(task_here(Case("mm", (length, *shape)), model.device), reuses=True)
    for length, weight in product(lengths, weights.values()):
        x = torch.randn_like(weight[:1].expand(length, -1)).contiguous()
        with TemporaryDirectory() as store:
            tuned = partial(_linear, x, weight, mode="tune", store=store)
            times_us = race({"bucket": partial(_linear, x, weight), "own": tuned}, x.device)
        speeds.append(times_us["own"] / times_us["bucket"])
    return {"bucketed_speed": geometric_mean(speeds)}


def _linear(x: torch.Tensor, weight: torch.Tensor, **asked: Any) -> torch.Tensor:
    with tilewright.settings(**asked):
        return tilewright.ops.linear(x, weight)


STEPS: dict[str, Any] = {
    "eager": partial(_serve, is_compiled=False),
    "compiled": partial(_serve, is_compiled=True),
    "converted": partial(_against_plain, name="converted"),
    "no_bundle": partial(_against_plain, name="no_bundle"),
    "lengths": _against_each_length,
}


def _main(step: str, folder: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    # cuDNN's attention builds a graph for each new length, which would hide our own host time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with current_gpu() or torch.device("cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        print(json.dumps(STEPS[step](model.eval())))


if __name__ == "__main__":
    _main(*sys.argv[1:])
