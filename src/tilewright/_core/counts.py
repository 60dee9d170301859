"""`stats` tells an operator what this process has had to do that a bundle should have spared it."""

import os
from dataclasses import dataclass
from typing import Any

from tilewright._core import workload_log
from tilewright._core.errors import ArgumentError

MAX_MISSED = 10_000  # problems that are remembered; their calls are counted all the same


@dataclass
class Stats:
    searches: int = 0  # problems whose candidates were timed
    compiles: int = 0  # kernels that our workers compiled, or took from Triton's cache
    misses: int = 0  # calls that found no stored choice, in `serve` or `frozen` mode


COUNTS = Stats()
_missed: set[str] = set()  # as lines of a workload


def stats(*, misses_to: str | os.PathLike[str] | None = None) -> Stats:
    """Give this process's counts so far: `.searches`, `.compiles` and `.misses`.

    misses_to: a workload for `tilewright tune`, which gets the missed problems that it lacks.
    """
    if misses_to is not None:
        if not isinstance(misses_to, str | os.PathLike):
            raise ArgumentError(f"misses_to must be a path, not {misses_to!r}")
        workload_log.add(os.path.expanduser(misses_to), sorted(_missed))
    return Stats(**vars(COUNTS))


def count_miss() -> None:
    COUNTS.misses += 1


def remember_miss(entry: dict[str, Any]) -> None:
    if len(_missed) < MAX_MISSED:
        _missed.add(workload_log.line_of(entry))


def _reset() -> None:
    vars(COUNTS).update(vars(Stats()))


os.register_at_fork(after_in_child=_reset)
