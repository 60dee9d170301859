"""The configs that a kernel of Inductor's is tried with.

Inductor guesses which axis is contiguous, and where it is wrong the best config is many steps from
its own. So a search jumps to a few shapes of tile, which can all be compiled ahead. Walking on from
the best of those gains about 1% more, and keeps the caller waiting for twice as long.
"""

from collections.abc import Sequence
from math import nan

from tilewright._autotune.explore.space import has_nothing_to_gain
from tilewright._autotune.space import candidate_of
from tilewright._core.search.neighbour_guide import Limits
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.walk import Walk
from tilewright._core.store.entry import Scope
from tilewright._core.trial import Candidate, Trial
from tilewright._torch.generated_kernels import BLOCKS, LOOPED, PERSISTENT, GeneratedKernel
from tilewright._tuner.tunable import SearchStart, Space

OWN = Candidate("triton", "inductor")  # whichever config Inductor picks for itself

# Each is a tile's sides and then its warps. They were fitted to sweeps of a VAE and a ResNet.
POINTWISE_JUMPS = ((256, 1), (512, 1), (1024, 8), (4096, 4))
LOOPED_JUMPS = ((16, 32, 4), (32, 16, 4), (64, 8, 4), (128, 4, 4), (1024, 4, 16))
PERSISTENT_JUMPS = ((2048, 2), (8192, 8))  # a tile's elements, as it holds whole rows
TILED_JUMPS = ((32, 128, 4), (64, 64, 4), (128, 32, 4))  # of a pointwise kernel with two axes


class BlockSpace(Space):
    """Starts from Inductor's own choice. Every other candidate gives the blocks and the warps."""

    def __init__(self, kernel: GeneratedKernel, floor_us: float = 0.0) -> None:
        """`floor_us` is the time to read or write each argument once."""
        self._kernel, self._floor_us = kernel, floor_us

    def seeds(self) -> list[Estimate]:
        return [Estimate(OWN, nan)]

    def admits(self, candidate: Candidate) -> bool:
        knobs = dict(candidate.params)
        if candidate == OWN or knobs.keys() != {*self._kernel.blocks, "num_warps"}:
            return candidate == OWN
        return all(
            type(value) is int and value.bit_count() == 1 and self._kernel.allows(knob, value)
            for knob, value in knobs.items()
        )

    def scope(self, effort: str) -> Scope:
        return Scope(("triton",), effort)

    def first_batch(self, start: SearchStart) -> list[Candidate]:
        return self.jumps()

    def guide(self, start: SearchStart) -> Walk:
        def moves(leader: Trial) -> Sequence[Candidate]:
            return [] if has_nothing_to_gain(leader.time_us, self._floor_us) else self.jumps()

        return Walk(OWN, moves, Limits(None, None))

    def jumps(self) -> list[Candidate]:
        kernel = self._kernel
        shapes: Sequence[tuple[int, ...]] = TILED_JUMPS if kernel.blocks[1:] else POINTWISE_JUMPS
        if kernel.kind == LOOPED:
            shapes = LOOPED_JUMPS
        elif kernel.kind == PERSISTENT:
            shapes = [(size // kernel.sizes["r0_"], warps) for size, warps in PERSISTENT_JUMPS]
        names = [*(block for block in BLOCKS.values() if block in kernel.blocks), "num_warps"]
        fitting = [shape for shape in shapes if len(shape) == len(names)]
        configs = (dict(zip(names, shape, strict=True)) for shape in fitting)
        return list(filter(self.admits, map(candidate_of, configs)))
