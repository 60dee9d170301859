"""Checks candidates' results against each other, where there is no reference."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from torch import Tensor

from tilewright._core.search.agreement import Finding, Relation, overall, vote
from tilewright._core.trial import Candidate
from tilewright._gpu import closeness
from tilewright._gpu.closeness import Gap
from tilewright._gpu.snapshot import digest
from tilewright._tuner import rounding
from tilewright._tuner.check import Comparison, describe_gap
from tilewright._tuner.memory import GuardedRun, Memory, Outcome, Output
from tilewright._tuner.results import Place, Results, copies, digest_of


class ByAgreement(Comparison):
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
        reused = self._memory.reused_inputs()
        if reused != self._reused:  # which no longer count
            self._reused, self._relations, self._kept = reused, {}, None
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
        return "; ".join(describe_gap(place, gap) for place, gap in gaps.items())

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
            self._memory.poison_outputs(but=self._memory.zeroed)
            self._has_poisoned, self._kept = True, None
            del kept, live
            return self._run_both(ours, theirs)
        gaps = self._gaps[self._digests[ours], self._digests[theirs]] = {
            place: self._gap(kept.get(place), live.get(place))
            for place, relation in relations.items()
            if relation is not Relation.SAME
        }
        del live
        if {relations[place] for place in gaps} == {Relation.DIFFERENT}:
            enough = any if all(map(rounding.is_faint, gaps.values())) else all
            if enough(self._is_rounding(gaps, candidate) for candidate in (ours, theirs)):
                return Relation.SAME
        return overall(relations.values())

    def _relate(self, kept: Tensor, live: Tensor) -> Relation:
        relation = super()._relate(kept, live)
        if relation is Relation.DIFFERENT and kept.shape == live.shape:
            start = self._memory.start_of(live)
            if closeness.are_partial_sums(kept, live, start, self._tolerance(live)):
                return Relation.SAME
        return relation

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
