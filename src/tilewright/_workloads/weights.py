"""A `Weight` holds as much of a layer as decides its products."""

from typing import NamedTuple

from tilewright._core.device import DEFAULT_CARD, Device, named
from tilewright._core.errors import ArgumentError
from tilewright._models.schemes import Quantisation, Scheme


class Weight(NamedTuple):
    """The sizes are one rank's share."""

    label: str
    n: int
    k: int
    has_bias: bool = False
    experts: int = 0
    chosen: int = 0  # experts for each token
    layout: str = "nt"
    scheme: Scheme | None = None  # None if it is multiplied in a float type
    is_fp32: bool = False  # whatever the type of the rest of the model


class Loading(NamedTuple):
    """How the model is going to be loaded, which decides the form of each weight."""

    quantisation: Quantisation | None = None
    dtype: str = "bf16"
    card: Device = named(DEFAULT_CARD)


def share(count: int, ranks: int, what: str) -> int:
    if count % ranks:
        raise ArgumentError(f"--tp {ranks} does not divide the {what}, {count}")
    return count // ranks


def share_of_key_value_heads(count: int, ranks: int) -> int:
    """With more ranks than heads, each rank has a copy of one."""
    return 1 if ranks % count == 0 else share(count, ranks, "key-value heads")
