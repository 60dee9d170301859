"""The space is that of the engines' own tuning scripts, without the configs that cannot win."""

from itertools import product
from typing import Any

from tilewright._engines.experts import Experts

Config = dict[str, Any]

KNOBS: dict[str, tuple[int, ...]] = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
GROUP = "GROUP_SIZE_M"
MANY_ROWS = 256  # for an expert; about where the files that the engines ship turn to groups
WGMMA_ROWS = 64  # a tile of this many rows may win even if most of them are padding
MAX_REGISTERS = 255


def whole_space(experts: Experts) -> list[Config]:
    """A step along K takes one scale: vLLM shortens a longer one, and SGLang gets it wrong."""
    depths = KNOBS["BLOCK_SIZE_K"]
    if experts.block:
        depths = tuple(sorted({min(depth, experts.block[1]) for depth in depths}))
    knobs = KNOBS | {"BLOCK_SIZE_K": depths}
    return [dict(zip(knobs, values, strict=True)) for values in product(*knobs.values())]


def fitting_space(experts: Experts, smem_bytes: int) -> list[Config]:
    """The others' stages exceed the shared memory, or their sums alone the registers."""

    def fits(config: Config) -> bool:
        rows, columns, depth, _, warps, stages = config.values()
        stage_bytes = (rows + columns) * depth * (1 if experts.is_fp8 else 2)
        has_registers = rows * columns / (32 * warps) <= MAX_REGISTERS
        return bool(has_registers and (stages - 1) * stage_bytes <= smem_bytes)

    return list(filter(fits, whole_space(experts)))


def promising_tiles(experts: Experts, tokens: int, smem_bytes: int) -> list[Config]:
    """They lack a GROUP_SIZE_M, which changes little and would only spread a search thin."""
    most_rows = max(WGMMA_ROWS, 2 * tokens - 1)  # no expert gets more than every token
    configs = fitting_space(experts, smem_bytes)
    return [tile_of(c) for c in configs if c[GROUP] == 1 and c["BLOCK_SIZE_M"] <= most_rows]


def tile_of(config: Config) -> Config:
    return {knob: config[knob] for knob in KNOBS if knob != GROUP}


def grouped(tile: Config, group: int) -> Config:
    return {knob: (tile | {GROUP: group})[knob] for knob in KNOBS}


def groups(experts: Experts, tokens: int) -> list[int]:
    """The likeliest comes first. Grouping pays once several tiles read one expert's weights."""
    has_many_rows = tokens * experts.chosen / experts.total > MANY_ROWS
    return sorted(KNOBS[GROUP], key=lambda group: has_many_rows and group == 1)
