"""A batch size's tile is searched, then its group, and the pick meets the engine's own config."""

from dataclasses import asdict
from typing import Any

import torch

from tilewright._autotune.function.result import Result
from tilewright._autotune.function.tune import tune
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._engines.decisions import server_arguments
from tilewright._engines.engines import Engine, engine_for, folder_of
from tilewright._engines.experts import BATCH_SIZES, Batch
from tilewright._engines.layer import Layer, needed_bytes
from tilewright._engines.space import Config, grouped, groups, promising_tiles, tile_of
from tilewright._gpu.capacity import check_memory

LEADERS = 2  # tiles that are tried with every group


def tune_batch(batch: Batch, device: Device, where: torch.device | None) -> dict[str, Any]:
    experts, tokens = batch.experts, batch.tokens
    engine = engine_here(experts.engine, device, where)
    assert where
    check_memory(batch.shape, needed_bytes(experts, tokens), device, where)
    key = {"tokens": tokens, **asdict(experts), "code": engine.source}
    with engine.understood():
        own, origin = engine.own_config(experts, tokens)
        layer = Layer(engine, experts, tokens, where)
        first_group, *_ = choices = groups(experts, tokens)
        tiles = tune(
            lambda tile: layer(grouped(tile, first_group)),
            [tile_of(own), *promising_tiles(experts, tokens, device.smem_bytes)],
            key=key,
            name="moe_tile",
            verify=layer.reference,
            max_trials=batch.max_trials,
        )
        finalists = [grouped(tile, group) for tile in _leaders(tiles) for group in choices]
        found = tune(layer, finalists, key=key, name="moe_group", verify=layer.reference)
        # The engine's own may order its rows in another way, so only times are compared.
        duel = tune(layer, [own, found.best], key=key, name="moe_duel", verify=False)
        files, needs_down = engine.file_names(experts), engine.ships_down_file(experts)
        untuned = {size: engine.own_config(experts, size)[0] for size in BATCH_SIZES}
    return {
        "tokens": tokens,
        "config": duel.best,
        "time_us": duel.time_us,
        "engine_config": own,
        "engine_source": origin,
        "engine_us": _time_us(duel, own),
        "trials": len(tiles.trials) + len(found.trials),
        "source": found.source,
        "files": files,
        "needs_down": needs_down,
        "arguments": server_arguments(folder_of(experts.engine), device, experts),
        "untuned": untuned,
    }


def engine_here(name: str, device: Device, where: torch.device | None) -> Engine:
    engine = engine_for(name, folder_of(name), device)
    if where is None or device.is_amd:
        raise ArgumentError("moe times the engine's kernel, so it needs an NVIDIA GPU")
    return engine


def _leaders(result: Result) -> list[Config]:
    working = (trial for trial in result.trials if trial.status == "ok")
    ranked = sorted(working, key=lambda trial: (trial.config != result.best, trial.time_us))
    return [trial.config for trial in ranked[:LEADERS]]


def _time_us(result: Result, config: Config) -> float | None:
    return next((t.time_us for t in result.trials if t.config == config and t.status == "ok"), None)
