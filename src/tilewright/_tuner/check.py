"""Checks a candidate's results against a reference, or against the other candidates' results."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright._core.search.agreement import Finding, Relation, overall, vote
from tilewright._core.trial import Candidate, CandidateError, Status
from tilewright._gpu import closeness
from tilewright._gpu.closeness import Gap
from tilewright._gpu.snapshot import digest, extent_of, spare_copy
from tilewright._tuner import rounding
from tilewright._tuner.memory import GuardedRun, Memory, Outcome, Output
from tilewright._tuner.options import Options
from tilewright._tuner.results import (
    Place,
    Results,
    copies,
    digest_of,
    has_tensors,
    name_of,
    tensors_returned,
)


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


def checker_for(
    options: Options,
    memory: Memory,
    runs: Mapping[Candidate, GuardedRun],
    reference: GuardedRun,
    layout_of: Callable[[Candidate], Hashable],
) -> Checker:
    """Make the check that a user has asked for. `reference` runs `options.verify`."""
    if callable(options.verify):
        return ByReference(memory, runs, options.scratch, reference)
    if options.verify:
        return ByAgreement(memory, runs, options.scratch, layout_of)
    return Checker()


class _Comparison(Checker):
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


class ByAgreement(_Comparison):
    """Lets the candidates vote. Those whose results have equal digests need no comparing."""

    needs_every_result = allows_reuse = True

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        layout_of: Callable[[Candidate], Hashable],
    ) -> None:
        super().__init__(memory, runs, scratch)
        self._layout_of = layout_of
        self._digests: dict[Candidate, Hashable] = {}
        self._relations: dict[tuple[Hashable, Hashable], Relation] = {}
        self._gaps: dict[tuple[Hashable, Hashable], dict[Place, Gap | None]] = {}
        self._noises: dict[Hashable, dict[Place, Gap]] = {}  # by digest
        self._kept: tuple[Candidate, Results] | None = None
        self._reused: set[Output] = set()
        self._has_poisoned = False

    def record(self, candidate: Candidate, outcome: Outcome) -> None:
        results = self._results(self._with_poison(candidate, outcome))
        if self._memory.reused_inputs() != self._reused:  # which no longer count
            self._reused, self._relations, self._kept = self._memory.reused_inputs(), {}, None
        regions = dict.fromkeys(place.region for place in results if isinstance(place, Output))
        written = [digest(region.live) for region in regions]
        returned = [digest_of(results[place]) for place in results if isinstance(place, int)]
        self._digests[candidate] = (tuple(written), tuple(returned))

    def record_duplicate(self, candidate: Candidate, original: Candidate) -> None:
        self._digests[candidate] = self._digests[original]

    def forget(self, candidate: Candidate) -> None:
        self._digests.pop(candidate, None)

    def check(self, leader: Candidate) -> Finding:
        finding = vote(leader, self._digests, self._layout_of, self._compare)
        if finding.fault and finding.rival:
            difference = self.difference(leader, finding.rival)
            return finding._replace(fault=f"{finding.fault}: {difference}")
        return finding

    def agrees(self, candidate: Candidate, winner: Candidate) -> bool | None:
        if candidate not in self._digests or winner not in self._digests:
            return None
        return self._compare(winner, candidate) is Relation.SAME

    def difference(self, ours: Candidate, theirs: Candidate) -> str:
        """Say in which tensors two candidates' results differ, and by how much."""
        self._compare(ours, theirs)
        gaps = self._gaps[self._digests[ours], self._digests[theirs]]
        return "; ".join(_describe(place, gap) for place, gap in gaps.items())

    def results_differ(self) -> bool:
        distinct = list({digest: c for c, digest in self._digests.items()}.values())
        return any(self._compare(distinct[0], c) is not Relation.SAME for c in distinct[1:])

    def _compare(self, ours: Candidate, theirs: Candidate) -> Relation:
        pair = (self._digests[ours], self._digests[theirs])
        if pair[0] == pair[1]:
            return Relation.SAME
        if pair not in self._relations:
            self._relations[pair] = self._run_both(ours, theirs)
        return self._relations[pair]

    def _run_both(self, ours: Candidate, theirs: Candidate) -> Relation:
        if self._kept is None or self._kept[0] != ours:
            self._kept = None  # so that there is one copy at a time
            self._kept = (ours, copies(self._results(self._memory.run(self._runs[ours]))))
        kept, live = self._kept[1], self._results(self._memory.run(self._runs[theirs]))
        relations = self._relate_each(kept, live)
        if {Relation.PART, Relation.WHOLE} & set(relations.values()) and not self._has_poisoned:
            # A right value looks unwritten in a buffer that held it already.
            self._memory.poison_outputs()
            self._has_poisoned, self._kept = True, None
            del kept, live
            return self._run_both(ours, theirs)
        gaps = self._gaps[self._digests[ours], self._digests[theirs]] = {
            place: self._gap(kept.get(place), live.get(place))
            for place, relation in relations.items()
            if relation is not Relation.SAME
        }
        del live
        if {relations[place] for place in gaps} == {Relation.DIFFERENT} and all(
            self._is_rounding(gaps, candidate) for candidate in (ours, theirs)
        ):
            return Relation.SAME
        return overall(relations.values())

    def _is_rounding(self, gaps: dict[Place, Gap | None], candidate: Candidate) -> bool:
        """Whether a candidate's own rounding errors are as large as these differences."""
        measured = {place: gap for place, gap in gaps.items() if gap and rounding.is_small(gap)}
        if len(measured) < len(gaps):
            return False
        result = self._digests[candidate]
        if result not in self._noises:
            self._noises[result] = rounding.noise(
                self._memory, self._runs[candidate], self._results
            )
        noise = self._noises[result]
        return all(p in noise and rounding.explains(noise[p], gap) for p, gap in measured.items())


class ByAuthor(_Comparison):
    """Compares each invented config with the author's own, from poisoned outputs. None votes."""

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        authors: Candidate,
        reference: Callable[[], GuardedRun],
        changes_tile: Callable[[Candidate], bool],
    ) -> None:
        """`reference` gives the run of the author's config, which may not be among `runs`."""
        super().__init__(memory, runs, scratch)
        self._authors, self._reference, self._changes_tile = authors, reference, changes_tile
        self._expected: Results | None = None
        self._is_telling = False

    def record(self, candidate: Candidate, outcome: Outcome) -> str | None:
        if candidate == self._authors:
            return None
        if self._expected is None:
            self._memory.poison_outputs()
            results = self._results(self._memory.run(self._reference()))
            self._expected, self._is_telling = copies(results), self._are_telling(results)
            outcome = self._memory.run(self._runs[candidate])
        if self._changes_tile(candidate) and not self._is_telling:
            raise CandidateError(Status.SKIPPED, "outputs of zeros or NaNs cannot prove a tile")
        relations = self._relate_each(self._expected, self._results(outcome))
        if overall(relations.values()) is not Relation.SAME:
            return "its results differ from those of the author's config"
        return None


class SameBits(_Comparison):
    """Compares candidates with the first that has worked, and allows for no rounding."""

    allows_reuse = True

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        first: Candidate,
    ) -> None:
        super().__init__(memory, runs, scratch)
        self._first = first
        results = self._results(memory.run(runs[first]))
        self._expected, self._is_telling = copies(results), self._are_telling(results)

    def repeats(self) -> bool:
        """Whether the first candidate gives its own bits again."""
        return self._matches(self._first)

    def objection(self, candidate: Candidate) -> str | None:
        if not self._is_telling:
            return "bitwise: outputs of zeros or NaNs cannot show that it has the same bits"
        return None if self._matches(candidate) else f"bitwise: its bits are not {self._first}'s"

    def _matches(self, candidate: Candidate) -> bool:
        live = self._results(self._memory.run(self._runs[candidate]))
        return live.keys() == self._expected.keys() and all(
            closeness.are_identical(self._expected[place], live[place]) for place in live
        )


class ByReference(_Comparison):
    """Compares every candidate with what the user's own function returns or writes."""

    def __init__(
        self,
        memory: Memory,
        runs: Mapping[Candidate, GuardedRun],
        scratch: Collection[Any],
        reference: GuardedRun,
    ) -> None:
        super().__init__(memory, runs, scratch)
        self._reference = reference
        self._expected: Results = {}

    def record(self, candidate: Candidate, outcome: Outcome) -> str | None:
        if not self._expected:
            self._expected = self._expect(self._with_poison(candidate, outcome))
            outcome = self._memory.run(self._runs[candidate])
        results = self._results(outcome)
        wanted = _returned_shapes(self._expected)
        if wanted and wanted != _returned_shapes(results):
            return f"it returns the shapes {_returned_shapes(results)}, and the reference {wanted}"
        for place, expected in self._expected.items():
            live = results[place]
            expected = expected.to(live.dtype)
            if self._relate(expected, live) is not Relation.SAME:
                return _describe(place, self._gap(expected, live), " from the reference")
        return None

    def _expect(self, first: Outcome) -> Results:
        """Run the reference, and match its results with those of a candidate's `first` run."""
        outputs = [place for place in self._results(first) if isinstance(place, Output)]
        changed = [output for output in outputs if not output.region.is_unchanged()]
        try:
            outcome = self._memory.run(self._reference)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CannotCheckError(f"verify raised {error!r}") from error
        returned = dict(enumerate(tensors_returned(outcome.returned)))
        if not has_tensors(outcome.returned):
            if not outputs and not returned:
                raise CannotCheckError("verify must return the tensors that are right")
            return copies(returned | {output: output.tensor for output in outputs})
        if has_tensors(first.returned):
            return copies(dict(returned.items()))
        return _as_outputs(outcome.returned, outputs, changed)


def _describe(place: Place, gap: Gap | None, other: str = "") -> str:
    return f"{name_of(place)} differs{other} {gap or 'in its shape or type'}"


def _as_outputs(returned: Any, outputs: list[Output], changed: list[Output]) -> Results:
    """Match what a reference has returned with the tensors that the candidates write."""
    if isinstance(returned, Mapping):
        unknown = returned.keys() - {output.name for output in outputs}
        if unknown:
            raise CannotCheckError(
                f"verify returned {unknown.pop()!r}, which the kernel does not write"
            )
        return {o: _shaped_as(o, returned[o.name]) for o in outputs if o.name in returned}
    values = tensors_returned(returned)
    if len(values) != len(outputs):  # without the IR, every argument counts as an output
        outputs = changed
    if len(values) != len(outputs):
        raise CannotCheckError("verify must return a dict from outputs' names to their values")
    return {o: _shaped_as(o, value) for o, value in zip(outputs, values, strict=True)}


def _shaped_as(output: Output, value: Tensor) -> Tensor:
    shape = tuple(output.tensor.shape)
    if value.numel() != output.tensor.numel():
        raise CannotCheckError(
            f"verify returned a tensor of shape {tuple(value.shape)} for {output.name}, "
            f"which is {shape}"
        )
    return spare_copy(value.detach()).reshape(shape)


def _returned_shapes(results: Results) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for place, tensor in results.items() if isinstance(place, int)]
