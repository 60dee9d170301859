"""`tilewright moe` races an engine's own way of tuning, and the best of its whole space."""

import json
import random
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

import tilewright
from tilewright._bench.fresh import in_new_process, wall_s
from tilewright._bench.kernels import Row
from tilewright._engines.experts import BATCH_SIZES, MAX_TRIALS, Batch, Experts
from tilewright._engines.layer import Layer
from tilewright._engines.model import experts_of
from tilewright._engines.space import fitting_space, whole_space
from tilewright._engines.tuning import engine_here, tune_batch
from tilewright._gpu.probe import probe_gpu
from tilewright._gpu.race import race

# By name: the fields of its config.json that shape its experts, and its tensor-parallel size.
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "Mixtral-8x7B": (
        {
            "model_type": "mixtral",
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        2,
    ),
    "Qwen3-30B-A3B-FP8": (
        {
            "model_type": "qwen3_moe",
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "moe_intermediate_size": 768,
            "num_attention_heads": 32,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        },
        1,
    ),
}
SAMPLED_CONFIGS = 8
# vLLM's script replays a graph of ten calls five times to warm up, and then times twenty.
CALLS_IN_GRAPH, REPLAYS = 10, 25
SWEPT_SIZES = (8, 256, 2048)


def tuning_time(where: torch.device, engine: str) -> Iterator[Row]:
    engine_here(engine, probe_gpu(where.index), where)
    for name, (document, tp) in MODELS.items():
        with TemporaryDirectory() as ours, TemporaryDirectory() as theirs:
            Path(ours, "config.json").write_text(json.dumps(document))
            command = ["moe", ours, "--engine", engine, "--tp", str(tp), "-o", ours, "--json"]
            start = time.perf_counter()
            rows = in_new_process("tilewright", command, ours)["batch_sizes"]
            took_s = time.perf_counter() - start
            engines_s = in_new_process(__name__, [name, engine], theirs)
        gains = [row["engine_us"] / row["time_us"] for row in rows if row["engine_us"]]
        yield {
            "model": name,
            "tilewright_s": took_s,
            "engines_way_extrapolated_s": engines_s,
            "mean_gain": geometric_mean(gains),
            "least_gain": min(gains),
        }


def against_whole_space(where: torch.device, engine: str) -> Iterator[Row]:
    """The store keeps the sweeps, so a run with `--store` resumes."""
    device = probe_gpu(where.index)
    for name, (document, tp) in MODELS.items():
        experts = experts_of(document, engine, tp)
        batches = (Batch(experts, size, MAX_TRIALS["default"]) for size in BATCH_SIZES)
        picks = {batch.tokens: tune_batch(batch, device, where) for batch in batches}
        space = fitting_space(experts, device.smem_bytes)
        for size in SWEPT_SIZES:
            layer, key = _layer(experts, size, where), {"model": name, "engine": engine, "M": size}
            with tilewright.settings(effort="exhaustive"):
                swept = tilewright.tune(
                    layer, space, key=key, name="moe_sweep", verify=layer.reference
                )
            rivals = {"ours": picks[size]["config"], "own": picks[size]["engine_config"]}
            rivals["best"] = swept.best
            times_us = race({n: partial(layer, config) for n, config in rivals.items()}, where)
            yield {
                "model": name,
                "batch": size,
                "configs": len(swept.trials),
                "vs_best_speed": times_us["best"] / times_us["ours"],
                "vs_engines_speed": times_us["own"] / times_us["ours"],
            }


def _layer(experts: Experts, tokens: int, where: torch.device) -> Layer:
    return Layer(engine_here(experts.engine, probe_gpu(where.index), where), experts, tokens, where)


def _engines_way_s(name: str, engine: str) -> float:
    """A sample of the space is compiled and timed in turn, at every batch size."""
    document, tp = MODELS[name]
    experts, spent_s = experts_of(document, engine, tp), 0.0
    space = whole_space(experts)
    sample = random.Random(0).sample(space, SAMPLED_CONFIGS)
    for size in BATCH_SIZES:
        layer = _layer(experts, size, torch.device("cuda", 0))
        for config in sample:
            start, graph = time.perf_counter(), torch.cuda.CUDAGraph()
            try:
                layer(config)
                with torch.cuda.graph(graph):
                    for _ in range(CALLS_IN_GRAPH):
                        layer(config)
            except OutOfResources:
                spent_s += time.perf_counter() - start
            else:  # one replay stands for all, as a bad config's would take minutes
                spent_s += time.perf_counter() - start + REPLAYS * wall_s(graph.replay, ())
    return spent_s * len(space) / len(sample)


if __name__ == "__main__":
    print(json.dumps(_engines_way_s(*sys.argv[1:])))
