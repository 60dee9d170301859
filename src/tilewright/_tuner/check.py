"""A `Checker` decides whether results are right, and a `Comparison` does so by comparing them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright._core.search.agreement import Finding, Relation
from tilewright._core.trial import Candidate
from tilewright._gpu import closeness
from tilewright._gpu.closeness import Gap
from tilewright._gpu.snapshot import extent_of
from tilewright._tuner.memory import GuardedRun, Memory, Outcome, Output
from tilewright._tuner.results import Place, Results, name_of, tensors_returned


class CannotCheckError(ArgumentError):
    """The check itself is at fault, which says nothing about the candidate in hand."""


class Checker:
    """Decides whether results are right. This base class finds no fault with any."""

    needs_every_result = False  # so candidates that were timed in an earlier search must run too

    def warm_up(self) -> None:
        """Load the kernels that the check uses, while the candidates are still compiling."""

    def record(self, candidate: Candidate, outcome: Outcome) -> str | None:
        """Take in a candidate's first run, and say what is wrong with it, if that shows yet."""
        return None

    def record_duplicate(self, candidate: Candidate, original: Candidate) -> None:
        """Note that a candidate is not run, as it would do just what another does."""

    def forget(self, candidate: Candidate) -> None:
        """Take back the record of a candidate that has since failed."""

    def check(self, leader: Candidate) -> Finding:
        """Decide whether the fastest candidate may win."""
        return Finding()

    def agrees(self, candidate: Candidate, winner: Candidate) -> bool | None:
        """Whether a candidate that has passed `record` gives the winner's result, if known."""
        return True

    def results_differ(self) -> bool:
        return False


class Comparison(Checker):
    """Compares all that a run returns or writes, allowing for rounding."""

    allows_reuse = False  # of an input as scratch space, by some candidates only

    def __init__(
        self, memory: Memory, runs: Mapping[Candidate, GuardedRun], scratch: Collection[Any]
    ) -> None:
        self._memory, self._runs, self._scratch = memory, runs, scratch
        self._is_first = True

    def warm_up(self) -> None:
        closeness.warm_up(self._memory.where, frozenset(self._memory.dtypes))

    def _with_poison(self, candidate: Candidate, outcome: Outcome) -> Outcome:
        """Run the first candidate again, if it left an output as it was."""
        is_first, self._is_first = self._is_first, False
        if is_first and self._memory.poison_unchanged():
            return self._memory.run(self._runs[candidate])
        return outcome

    def _results(self, outcome: Outcome) -> Results:
        results: Results = dict(enumerate(tensors_returned(outcome.returned)))
        results.update({o: o.tensor for o in outcome.outputs if not self._is_scratch(o)})
        reused = self._memory.reused_inputs() if self.allows_reuse else set()
        return {place: t for place, t in results.items() if place not in reused} or results

    def _is_scratch(self, output: Output) -> bool:
        """A kernel's scratch space is named, and a function's is given as tensors."""
        start, end = extent_of(output.tensor)
        for given in self._scratch:
            if isinstance(given, Tensor):
                first, last = extent_of(given)
                if first <= start and end <= last:
                    return True
            elif given == output.name:
                return True
        return False

    def _relate_each(self, kept: Results, live: Results) -> dict[Place, Relation]:
        for place in live.keys() - kept.keys():
            if isinstance(place, Output):  # which the run that is kept has never written
                kept[place] = self._memory.start_of(place.tensor)
        if kept.keys() != live.keys():
            return dict.fromkeys(kept.keys() ^ live.keys(), Relation.DIFFERENT)
        return {place: self._relate(kept[place], live[place]) for place in live}

    def _relate(self, kept: Tensor, live: Tensor) -> Relation:
        if (kept.shape, kept.dtype) != (live.shape, live.dtype):
            return Relation.DIFFERENT
        return closeness.relate(kept, live, self._memory.start_of(live), self._tolerance(live))

    def _gap(self, kept: Tensor | None, live: Tensor | None) -> Gap | None:
        """Measure a difference, unless it is one of shape or type."""
        if kept is None or live is None or (kept.shape, kept.dtype) != (live.shape, live.dtype):
            return None
        return closeness.gap(kept, live, self._tolerance(live))

    def _tolerance(self, live: Tensor) -> float:
        memory, dtype = self._memory, live.dtype.to_real()
        floats = [each for each in (dtype, *memory.dtypes) if each.is_floating_point]
        return closeness.tolerance(dtype, floats or [torch.float64], memory.has_atomics)

    def _are_telling(self, results: Results) -> bool:
        """Whether every output has a value that another way of computing would hardly hit on."""
        found = []
        for place, live in results.items():
            # Without a kernel's IR, its inputs pass for outputs.
            if isinstance(place, Output) and not place.is_certain and place.region.is_unchanged():
                continue
            start = self._memory.start_of(live).to(live.device)
            found.append(bool(((live != start) & (live != 0) & (live == live)).any()))
        return bool(found) and all(found)


def describe_gap(place: Place, gap: Gap | None, other: str = "") -> str:
    return f"{name_of(place)} differs{other} {gap or 'in its shape or type'}"
