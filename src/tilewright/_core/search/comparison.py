"""Where there is no reference, a config's output is compared with the other configs' outputs."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import Enum
from fractions import Fraction
from typing import NamedTuple

from tilewright._core.trial import Candidate


class Relation(Enum):
    SAME = "same"
    PART = "part"  # equal where it writes, but the other writes more
    WHOLE = "whole"
    DIFFERENT = "different"


class Verdict(NamedTuple):
    fault: str | None = None
    contested: bool = False  # results differ, and none has a majority


Compare = Callable[[Candidate, Candidate], Relation]


class Witnesses(ABC):
    """Each config that has run has a digest of its result. Equal ones need no comparing."""

    def __init__(self) -> None:
        self._digests: dict[Candidate, Hashable] = {}
        self._relations: dict[tuple[Hashable, Hashable], Relation] = {}

    @abstractmethod
    def verdict(self, leader: Candidate) -> Verdict: ...

    @abstractmethod
    def _relation(self, ours: Candidate, theirs: Candidate) -> Relation:
        """This runs both, and compares their results."""

    def disputed(self) -> bool:
        distinct = list({digest: c for c, digest in self._digests.items()}.values())
        return any(self._compare(distinct[0], c) is not Relation.SAME for c in distinct[1:])

    def _compare(self, ours: Candidate, theirs: Candidate) -> Relation:
        pair = (self._digests[ours], self._digests[theirs])
        if pair[0] == pair[1]:
            return Relation.SAME
        if pair not in self._relations:
            self._relations[pair] = self._relation(ours, theirs)
        return self._relations[pair]


def overall(relations: Iterable[Relation]) -> Relation:
    """These are the relations of two results' outputs, one by one."""
    found = set(relations) - {Relation.SAME}
    return found.pop() if len(found) == 1 else Relation.DIFFERENT if found else Relation.SAME


def compare_outputs(
    leader: Candidate,
    results: Mapping[Candidate, Hashable],
    layout_of: Callable[[Candidate], Hashable],
    compare: Compare,
) -> Verdict:
    """`results` are equal for configs that write the same bits.

    Configs of one layout differ only in how they are launched, so they share one voice. Where
    layouts disagree with no majority, the leader must still agree with most of its own.
    """
    sizes = Counter(map(layout_of, results))
    shares = {c: Fraction(1, sizes[layout_of(c)]) for c in results}
    verdict = _by_majority(leader, _pooled(shares, results), compare)
    if not verdict.contested:
        return verdict
    own = {c: share for c, share in shares.items() if layout_of(c) == layout_of(leader)}
    among_own = _by_majority(leader, _pooled(own, results), compare)
    return among_own if among_own.fault else verdict


def _pooled(
    shares: Mapping[Candidate, Fraction], results: Mapping[Candidate, Hashable]
) -> dict[Candidate, Fraction]:
    """One config speaks for each distinct result, with the shares of all that give it."""
    firsts: dict[Hashable, Candidate] = {}
    weights: dict[Candidate, Fraction] = defaultdict(Fraction)
    for candidate in sorted(shares, key=str):  # not in the order in which they compiled
        weights[firsts.setdefault(results[candidate], candidate)] += shares[candidate]
    return weights


def _by_majority(
    leader: Candidate, weights: Mapping[Candidate, Fraction], compare: Compare
) -> Verdict:
    relations = {other: compare(leader, other) for other in weights}
    for other, relation in relations.items():
        if relation is Relation.PART:
            return Verdict(f"it writes only part of what {other} writes")
    counted = {c: count for c, count in weights.items() if relations[c] is not Relation.WHOLE}
    total = sum(counted.values())
    dissenters = {c: n for c, n in counted.items() if relations[c] is Relation.DIFFERENT}
    if 2 * sum(dissenters.values()) < total:
        return Verdict()
    # Boyer and Moore's count finds a majority in one pass; every comparison costs launches.
    rival, lead = leader, Fraction()
    for other, count in dissenters.items():
        lead += count if lead and compare(rival, other) is Relation.SAME else -count
        if lead < 0:
            rival, lead = other, -lead
    agreeing = sum(n for c, n in dissenters.items() if compare(rival, c) is Relation.SAME)
    if 2 * agreeing > total:
        return Verdict(f"a majority of the configs, such as {rival}, agree on another result")
    return Verdict(contested=True)
