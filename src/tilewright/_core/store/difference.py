"""These say how far apart two keys of the store are, and in what."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from tilewright._core.errors import NotTunedError

# In doublings: a key of another type or card is further off than most other sizes are.
UNLIKE = 8.0

Fields = dict[str, Any]


def fields(key: dict[str, Any]) -> Fields:
    """Each value goes by its path, such as "problem.a.shape[1]"."""
    return {path.lstrip("."): value for path, value in _walk(key, "")}


def distance(ours: Fields, theirs: Fields) -> float:
    """The distance is in doublings of the sizes."""
    total = 0.0
    for name in _differing(ours, theirs):
        a, b = ours.get(name), theirs.get(name)
        total += abs(doublings(a) - doublings(b)) if is_size(a) and is_size(b) else UNLIKE
    return total


def is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and value >= 0


def doublings(size: int) -> float:
    return math.log2(size + 0.5)


def not_tuned(subject: str, key: dict[str, Any], stored: Iterable[dict[str, Any]]) -> NotTunedError:
    ours = fields(key)
    nearest = min(map(fields, stored), key=lambda theirs: distance(ours, theirs), default=None)
    if nearest is None:
        detail = "the store holds nothing like it"
    else:
        detail = "the nearest stored key differs in " + "; ".join(
            f"{name} ({nearest.get(name)!r} there, {ours.get(name)!r} here)"
            for name in _differing(ours, nearest)
        )
    return NotTunedError(f"mode is frozen, and {subject} has not been tuned: {detail}")


def _differing(ours: Fields, theirs: Fields) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _walk(item, f"{path}.{name}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _walk(item, f"{path}[{index}]")
    else:
        yield path, value
