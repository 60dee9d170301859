"""`early_config_prune` drops the configs of someone else's GEMM that cannot win."""

from collections.abc import Iterable, Mapping
from typing import Any

import triton

from tilewright._gpu.probe import find_card
from tilewright._perf_model import gemm

STAGE_COUNTS_KEPT = 2
UNKNOWN_SIZE = 4096


def early_config_prune(
    configs: Iterable[triton.Config],
    named_args: Mapping[str, Any],
    device: str | None = None,
    **kwargs: Any,
) -> list[triton.Config]:
    """Configs stay if they fit shared memory, with the two likeliest `num_stages` of each tile.

    They keep their order. If none fits, the smallest is returned, for the compiler to judge.
    """
    configs, arguments, card = list(configs), {**(named_args or {}), **kwargs}, find_card(device)[0]
    knobs = {index: arguments | config.all_kwargs() for index, config in enumerate(configs)}
    tiled = {i: gemm.config_of(v) for i, v in knobs.items() if None not in gemm.blocks_of(v)}
    if not tiled:
        return configs
    problem = gemm.problem_of(arguments, gemm.sizes_of(arguments, UNKNOWN_SIZE), card)
    times_us = dict(zip(tiled, gemm.price([*tiled.values()], problem, card).time_us, strict=True))
    kept, stage_counts = {*knobs} - {*tiled}, dict[str, set[int]]()
    for index in sorted(tiled, key=times_us.__getitem__):
        others = configs[index].all_kwargs() | {"num_stages": None}
        counts = stage_counts.setdefault(repr(sorted(others.items())), set())
        if gemm.fits(tiled[index], problem, card):
            if len(counts) < STAGE_COUNTS_KEPT:
                counts.add(tiled[index].stages)
            if tiled[index].stages in counts:
                kept.add(index)
    kept = kept or {min(tiled, key=lambda index: tiled[index].smem_bytes(problem, card))}
    return [configs[index] for index in sorted(kept)]
