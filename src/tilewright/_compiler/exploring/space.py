"""The configs that a kernel of Inductor's is tried with.

Inductor guesses which axis is contiguous, and where it is wrong the best config is many steps from
its own. So the first step jumps to a few shapes of tile, which can all be compiled ahead.
"""

from collections.abc import Iterator, Mapping, Sequence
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

Knobs = Mapping[str, int]

OWN = Candidate("triton", "inductor")  # whichever config Inductor picks for itself

# Each is a tile's sides and then its warps. They were fitted to sweeps of a VAE and a ResNet.
POINTWISE_JUMPS = ((256, 1), (512, 1), (1024, 8), (4096, 4))
LOOPED_JUMPS = ((16, 32, 4), (32, 16, 4), (64, 8, 4), (128, 4, 4), (1024, 4, 16))
PERSISTENT_JUMPS = ((2048, 2), (8192, 8))  # a tile's elements, as it holds whole rows
TILED_JUMPS = ((32, 128, 4), (64, 64, 4), (128, 32, 4))  # of a pointwise kernel with two axes

# A further step keeps the caller waiting for a compilation, which only so much can be worth.
WORTH_A_STEP_US = 250
MAX_TRIALS = 20
MAX_A_THREAD = 64  # elements of a tile; more would spill, and take long to compile


class BlockSpace(Space):
    """Starts from Inductor's own choice. Every other candidate gives the blocks and the warps."""

    def __init__(self, kernel: GeneratedKernel) -> None:
        self._kernel = kernel
        self.floor_us = 0.0  # to read or write each argument once, when those are known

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
            if has_nothing_to_gain(leader.time_us, self.floor_us):
                return []
            if leader.candidate == OWN and self.jumps():
                return self.jumps()
            is_far = leader.time_us - self.floor_us > WORTH_A_STEP_US
            return self.neighbours(leader.candidate) if is_far else []

        return Walk(OWN, moves, Limits(MAX_TRIALS, None))

    def jumps(self) -> list[Candidate]:
        kernel = self._kernel
        shapes: Sequence[tuple[int, ...]] = TILED_JUMPS if kernel.blocks[1:] else POINTWISE_JUMPS
        if kernel.kind == LOOPED:
            shapes = LOOPED_JUMPS
        elif kernel.kind == PERSISTENT:
            shapes = [(size // kernel.sizes["r0_"], warps) for size, warps in PERSISTENT_JUMPS]
        names = [*(block for block in BLOCKS.values() if block in kernel.blocks), "num_warps"]
        fitting = [shape for shape in shapes if len(shape) == len(names)]
        return self._worth_compiling(dict(zip(names, shape, strict=True)) for shape in fitting)

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        knobs = self.knobs_of(candidate)
        return self._worth_compiling(knobs | step for step in self._steps(knobs))

    def knobs_of(self, candidate: Candidate) -> dict[str, int]:
        return self._kernel.own_knobs() if candidate == OWN else dict(candidate.params)

    def _steps(self, knobs: Knobs) -> Iterator[dict[str, int]]:
        """Double or halve the warps, or a block: alone, and with the warps."""
        for factor in (2, 0.5):
            warps = {"num_warps": int(factor * knobs["num_warps"])}
            yield warps
            for block in self._kernel.blocks:
                yield {block: int(factor * knobs[block])}
                yield {block: int(factor * knobs[block])} | warps

    def _worth_compiling(self, configs: Iterator[Knobs]) -> list[Candidate]:
        valid = filter(self.admits, map(candidate_of, configs))
        return [c for c in valid if self._elements_a_thread(dict(c.params)) <= MAX_A_THREAD]

    def _elements_a_thread(self, knobs: Knobs) -> float:
        elements = 1
        for axis, size in self._kernel.sizes.items():
            elements *= knobs.get(BLOCKS[axis], size)
        return elements / (32 * knobs["num_warps"])
