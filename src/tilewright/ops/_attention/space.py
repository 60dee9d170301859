"""The configs of attention's kernels. Each list is in order of how often its configs win."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright._core.device import Device
from tilewright._core.search.buckets import power_of_two
from tilewright._core.trial import Candidate
from tilewright.ops._attention.problem import Attention

ITEM_BYTES = 2
MOST_CONFIGS = 8
MOST_CONFIGS_OF_A_GRADIENT = 3  # every pair of them is a candidate


class Config(NamedTuple):
    """A program owns `tile` lines of the mask, and walks along them a `block` at a time."""

    tile: int
    block: int
    warps: int
    stages: int
    tma: int = 0
    waves: int = 0  # forward: the keys are shared out until each SM has this many programs
    apart: int = 0  # the keys' and the values' gradients have programs of their own

    def params(self, prefix: str = "") -> list[tuple[str, int]]:
        return [(prefix + name, value) for name, value in self._asdict().items() if value]

    @classmethod
    def of(cls, candidate: Candidate, prefix: str = "") -> "Config":
        params = dict(candidate.params)
        return cls(*(params.get(prefix + name, 0) for name in cls._fields))


# By the widest head that they are for.
FORWARD = {
    64: [Config(128, 64, 4, 3), Config(64, 64, 4, 3), Config(128, 128, 8, 3)],
    128: [Config(128, 128, 8, 3), Config(64, 64, 4, 3), Config(128, 64, 8, 3)],
    256: [Config(128, 64, 8, 2), Config(64, 32, 4, 2), Config(64, 64, 4, 3)],
}
QUERY_GRADIENT = {
    64: [Config(64, 64, 4, 3), Config(128, 64, 8, 3)],
    128: [Config(128, 64, 8, 3), Config(64, 64, 4, 2)],
    256: [Config(128, 32, 8, 2), Config(64, 32, 4, 2)],
}
KEY_GRADIENTS = {
    64: [Config(64, 64, 4, 3), Config(128, 64, 8, 3)],
    128: [Config(128, 64, 8, 3), Config(64, 64, 4, 2)],
    256: [Config(128, 32, 8, 2, apart=1), Config(64, 32, 4, 2, apart=1)],
}
# For cards with little shared memory.
SMALL = [Config(64, 32, 4, 2), Config(32, 32, 4, 1), Config(16, 16, 4, 1)]
DECODING = [
    Config(16, 64, 4, 3, waves=2),
    Config(16, 128, 4, 3, waves=2),
    Config(16, 64, 2, 3, waves=4),
    Config(16, 32, 2, 3, waves=4),
    Config(16, 64, 4, 3),
]


def forward(problem: Attention, device: Device) -> list[Config]:
    if problem.has_few_rows:
        tile = max(power_of_two(problem.queries * problem.group), 16)
        listed = [config._replace(tile=tile) for config in DECODING]
    else:
        listed = _with_tma(FORWARD[_width(problem)], device)
    return _fitting(listed, problem, device, held=1)[:MOST_CONFIGS]


def gradients(problem: Attention, device: Device) -> list[tuple[Config, Config]]:
    for_queries, for_keys = (
        _fitting(_with_tma(table[_width(problem)], device), problem, device, held=2)
        for table in (QUERY_GRADIENT, KEY_GRADIENTS)
    )
    most = MOST_CONFIGS_OF_A_GRADIENT
    return [(first, second) for first in for_queries[:most] for second in for_keys[:most]]


def block_width(width: int) -> int:
    return max(power_of_two(width), 16)


def _width(problem: Attention) -> int:
    return max(block_width(problem.q.shape[3]), block_width(problem.v.shape[3]), 64)


def _with_tma(configs: Sequence[Config], device: Device) -> list[Config]:
    return [config._replace(tma=int(device.has_tma)) for config in configs]


def _fitting(listed: list[Config], problem: Attention, device: Device, held: int) -> list[Config]:
    """Keep the configs that fit shared memory, with `held` tiles and two blocks in each stage."""

    def fits(config: Config) -> bool:
        rows = held * config.tile + 2 * config.stages * config.block
        return rows * _width(problem) * ITEM_BYTES < device.smem_bytes

    return [*filter(fits, listed)] or [*filter(fits, SMALL)]
