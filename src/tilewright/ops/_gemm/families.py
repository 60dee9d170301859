"""A family is one way to run a tiled product. Code asks for its traits, never for its name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # in stored results
    kernel: str  # the module of each op's kernels that runs it
    by_pointer: bool = False  # one program a tile; the others are persistent, and load by TMA
    is_specialised: bool = False  # one warp loads, and warpgroups multiply
    takes_turns: bool = False  # each warpgroup has whole tiles of its own
    splits_k: bool = False  # every tile is shared out along K
    streams_k: bool = False  # only the last wave's tiles are
    slides: bool = False  # a thread holds a depthwise filter, and moves down the image

    @property
    def is_plain_tma(self) -> bool:
        """The multiplying warps issue the loads too, as Triton pipelines them."""
        return not (self.by_pointer or self.is_specialised)

    @property
    def shares_tiles(self) -> bool:
        return self.splits_k or self.streams_k


POINTER = Family("pointer", "pointer", by_pointer=True)
SPLIT_K = replace(POINTER, name="split_k", splits_k=True)
TMA = Family("tma", "tma")
COOPERATIVE = Family("cooperative", "hopper", is_specialised=True)
PING_PONG = replace(COOPERATIVE, name="ping_pong", takes_turns=True)
STREAM_K = replace(COOPERATIVE, name="stream_k", streams_k=True)
FAMILIES = (POINTER, SPLIT_K, TMA, COOPERATIVE, PING_PONG, STREAM_K)
