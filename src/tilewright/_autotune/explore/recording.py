"""Adds an explored call to a workload, with the grids that its search may ask for."""

from collections.abc import Sequence
from itertools import product
from math import prod

from tilewright._autotune.call import Call
from tilewright._autotune.explore.space import tiles_of
from tilewright._autotune.kernel import KernelDefinition
from tilewright._autotune.recorded_call import workload_entry
from tilewright._autotune.space import Config, changed
from tilewright._core import workload_log

MAX_DOUBLINGS = 3  # of a tile, beyond the author's values
MAX_GRIDS = 1024


def record_exploration(call: Call, definition: KernelDefinition) -> None:
    listed = call.tuner.configs
    tiles = tiles_of(listed, listed[0], is_asked=bool(definition.options.explore))
    entry = workload_entry(call, _within_reach(listed, tiles), definition.is_bare)
    workload_log.note(entry | {"explore": True})


def _within_reach(listed: Sequence[Config], tiles: list[str]) -> list[Config]:
    """List the configs with other tiles, going less far where there would be too many."""
    # One config stands for all that differ only in tiles and launch options.
    bases = {str(config.kwargs | dict.fromkeys(tiles)): config for config in listed}.values()
    for doublings in range(MAX_DOUBLINGS, -1, -1):
        choices = [_scaled(listed, name, doublings) for name in tiles]
        if len(bases) * prod(map(len, choices)) <= MAX_GRIDS:
            points = [dict(zip(tiles, values, strict=True)) for values in product(*choices)]
            return [changed(base, point) for base in bases for point in points]
    return []


def _scaled(listed: Sequence[Config], tile: str, doublings: int) -> list[int]:
    values = [config.kwargs[tile] for config in listed if type(config.kwargs.get(tile)) is int]
    scaled = {value * 2.0**power for value in values for power in range(-doublings, doublings + 1)}
    return sorted(int(value) for value in scaled if value.is_integer())
