"""The configs of attention's kernels. Each list is in order of how often they won on an H100."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright._core.device import Device
from tilewright._core.search.buckets import power_of_two
from tilewright._core.trial import Candidate
from tilewright.ops._attention.problem import Attention

ITEM_BYTES = 2


class Config(NamedTuple):
    """A program owns `tile` lines of the mask, and walks along them a `block` at a time."""

    tile: int
    block: int
    warps: int
    stages: int
    tma: int = 0
    waves: int = 0  # forward: the keys are shared out until each SM has this many programs
    apart: int = 0  # the keys' and the values' gradients have programs of their own
    registers: int = 0  # the most that a thread may have

    def params(self, prefix: str = "") -> list[tuple[str, int]]:
        return [(prefix + name, value) for name, value in self._asdict().items() if value]

    @classmethod
    def of(cls, candidate: Candidate, prefix: str = "") -> "Config":
        params = dict(candidate.params)
        return cls(*(params.get(prefix + name, 0) for name in cls._fields))


# By the widest head that they are for. Most leave room for a second program on an SM, whose
# products then overlap the first one's softmax.
FORWARD = {
    64: [
        Config(64, 64, 4, 2, registers=128),
        Config(128, 64, 4, 3),
        Config(64, 128, 4, 2, registers=168),
        Config(128, 64, 8, 3, registers=128),
    ],
    128: [Config(64, 64, 4, 3), Config(128, 64, 8, 2, registers=128), Config(64, 64, 4, 2)],
    256: [Config(128, 64, 8, 2), Config(64, 32, 4, 2)],
}
QUERY_GRADIENT = {
    64: [Config(64, 64, 4, 3, registers=168), Config(128, 64, 8, 3, registers=128)],
    128: [Config(64, 64, 4, 2), Config(128, 64, 8, 3), Config(64, 32, 4, 3)],
    256: [Config(128, 32, 8, 2), Config(64, 32, 4, 3)],
}
KEY_GRADIENTS = {
    64: [Config(64, 64, 4, 3), Config(64, 32, 4, 3, registers=168)],
    128: [Config(64, 32, 4, 3), Config(64, 64, 4, 2)],
    256: [Config(64, 64, 4, 2, apart=1), Config(64, 32, 4, 3, apart=1)],
}
# All share the keys out where the SMs would else be idle, as a cache fills after it was timed.
DECODING = [
    Config(16, 64, 4, 3, waves=1),
    Config(16, 128, 4, 3, waves=1),
    Config(16, 64, 4, 2, waves=1),
    Config(16, 32, 2, 3, waves=2),
]
SMALL = [Config(64, 32, 4, 2), Config(32, 32, 4, 1), Config(16, 16, 4, 1)]  # if no other fits


def forward(problem: Attention, device: Device) -> list[Config]:
    if problem.has_few_rows:
        tile = max(power_of_two(problem.queries * problem.group), 16)
        listed = [config._replace(tile=tile) for config in DECODING]
    else:
        listed = _for_card(FORWARD[_width(problem)], device)
        tiles = problem.batch * problem.q.shape[1] * problem.queries // listed[0].tile
        if 2 * tiles <= device.sm_count and problem.keys > 2 * problem.queries:
            listed.insert(0, listed[0]._replace(waves=1))
    return _fitting(listed, problem, device, held=1)


def gradients(problem: Attention, device: Device) -> list[tuple[Config, Config]]:
    """Pair each config for the queries' gradient with each for the other two."""
    for_queries, for_keys = (
        _fitting(_for_card(table[_width(problem)], device), problem, device, held=2)
        for table in (QUERY_GRADIENT, KEY_GRADIENTS)
    )
    return [(first, second) for first in for_queries for second in for_keys]


def block_width(width: int) -> int:
    return max(power_of_two(width), 16)


def _width(problem: Attention) -> int:
    return max(block_width(problem.q.shape[3]), block_width(problem.v.shape[3]), 64)


def _for_card(configs: Sequence[Config], device: Device) -> list[Config]:
    """Use TMA where there is one. The limits on registers are for Hopper's products alone."""
    limits = {} if device.capability == 90 else {"registers": 0}
    return [config._replace(tma=int(device.has_tma), **limits) for config in configs]


def _fitting(listed: list[Config], problem: Attention, device: Device, held: int) -> list[Config]:
    """Keep the configs that fit shared memory, with `held` tiles and two blocks in each stage."""

    def fits(config: Config) -> bool:
        rows = held * config.tile + 2 * config.stages * config.block
        return rows * _width(problem) * ITEM_BYTES < device.smem_bytes

    return [*filter(fits, listed)] or [*filter(fits, SMALL)]
