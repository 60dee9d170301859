"""A `Weight` holds as much of a layer as decides its products."""

from typing import NamedTuple

from tilewright._core.errors import ArgumentError


class Weight(NamedTuple):
    """The sizes are one rank's share."""

    label: str
    n: int
    k: int
    has_bias: bool = False
    experts: int = 0
    chosen: int = 0  # experts for each token
    layout: str = "nt"


def share(count: int, ranks: int, what: str) -> int:
    if count % ranks:
        raise ArgumentError(f"--tp {ranks} does not divide the {what}, {count}")
    return count // ranks


def share_of_key_value_heads(count: int, ranks: int) -> int:
    """With more ranks than heads, each rank has a copy of one."""
    return 1 if ranks % count == 0 else share(count, ranks, "key-value heads")
