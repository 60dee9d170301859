"""Makes a function explorable, from the config that has won among the author's."""

from collections.abc import Mapping
from functools import cache

from tilewright._autotune.explore.space import ExploredSpace, tiles_of, with_budget
from tilewright._autotune.function.tunable import FunctionTunable
from tilewright._autotune.space import Config, knobs_of
from tilewright._core.trial import Candidate
from tilewright._tuner.check import Checker
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.references import ByAuthor
from tilewright._tuner.tunable import Build


class FunctionExploration(FunctionTunable):
    space: ExploredSpace
    is_optional = True

    def __init__(self, listed: FunctionTunable, start: Config) -> None:
        vars(self).update(vars(listed))
        self.options = with_budget(listed.options)
        # Nothing checks a scratch buffer, whose size may follow the tile.
        tiles = [] if self.options.scratch else tiles_of(listed.space.listed, start, is_asked=True)
        # The function may not know what to do with a knob that it has never been given.
        options = [name for name in ("num_warps", "num_stages") if name in knobs_of(start)]
        self.space = ExploredSpace(
            [start], [start], self.options, tiles=tiles, launch_options=options
        )
        self.key = listed.key | {"explored": {"start": str(self.space.start)}}

    def load_guess(self, candidate: Candidate) -> None:
        """Take the start on trust: it is the only guess, and the first search has loaded it."""

    def changes_tile(self, candidate: Candidate) -> bool:
        return self.space.changes_layout(candidate)

    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        start = self.space.start
        reference = cache(lambda: self.bind(start, Build()).run_guarded)
        return ByAuthor(memory, runs, self.options.scratch, start, reference, self.changes_tile)
