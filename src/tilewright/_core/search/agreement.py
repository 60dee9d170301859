"""Decides by a vote of the configs whether one's result is right, where there is no reference."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import Enum
from fractions import Fraction
from typing import NamedTuple

from tilewright._core.trial import Candidate


class Relation(Enum):
    """How one result compares with another."""

    SAME = "same"
    PART = "part"  # equal where it writes, but the other writes more
    WHOLE = "whole"
    DIFFERENT = "different"


class Finding(NamedTuple):
    """What the check of a result has found."""

    fault: str | None = None
    is_disputed: bool = False  # results differ, and none has a majority
    rival: Candidate | None = None  # a config whose result is another


Compare = Callable[[Candidate, Candidate], Relation]


def overall(relations: Iterable[Relation]) -> Relation:
    """Combine the relations of two results' tensors into that of the whole results."""
    found = set(relations) - {Relation.SAME}
    if not found:
        return Relation.SAME
    return found.pop() if len(found) == 1 else Relation.DIFFERENT


def vote(
    leader: Candidate,
    results: Mapping[Candidate, Hashable],
    layout_of: Callable[[Candidate], Hashable],
    compare: Compare,
) -> Finding:
    """Check the leader's result against the others. `results` are digests of their bits.

    Configs of one layout differ only in how they are launched, so they share one vote. Where
    layouts disagree with no majority, the leader must still agree with most of its own.
    """
    sizes = Counter(map(layout_of, results))
    shares = {c: Fraction(1, sizes[layout_of(c)]) for c in results}
    finding = _by_majority(leader, _pooled(shares, results), compare)
    if not finding.is_disputed:
        return finding
    own = {c: share for c, share in shares.items() if layout_of(c) == layout_of(leader)}
    among_own = _by_majority(leader, _pooled(own, results), compare)
    return among_own if among_own.fault else finding


def _pooled(
    shares: Mapping[Candidate, Fraction], results: Mapping[Candidate, Hashable]
) -> dict[Candidate, Fraction]:
    """Pick one config for each distinct result, and give it the shares of all that have it."""
    firsts: dict[Hashable, Candidate] = {}
    weights: dict[Candidate, Fraction] = defaultdict(Fraction)
    for candidate in sorted(shares, key=str):  # not in the order in which they compiled
        weights[firsts.setdefault(results[candidate], candidate)] += shares[candidate]
    return weights


def _by_majority(
    leader: Candidate, weights: Mapping[Candidate, Fraction], compare: Compare
) -> Finding:
    relations = {other: compare(leader, other) for other in weights}
    for other, relation in relations.items():
        if relation is Relation.PART:
            return Finding(f"it writes only part of what {other} writes", rival=other)
    counted = {c: count for c, count in weights.items() if relations[c] is not Relation.WHOLE}
    total = sum(counted.values())
    dissenters = {c: n for c, n in counted.items() if relations[c] is Relation.DIFFERENT}
    if 2 * sum(dissenters.values()) < total:
        return Finding()
    # Boyer and Moore's count finds a majority in one pass; every comparison costs launches.
    rival, lead = leader, Fraction()
    for other, count in dissenters.items():
        lead += count if lead and compare(rival, other) is Relation.SAME else -count
        if lead < 0:
            rival, lead = other, -lead
    agreeing = sum(n for c, n in dissenters.items() if compare(rival, c) is Relation.SAME)
    if 2 * agreeing > total:
        fault = f"a majority of the configs, such as {rival}, agree on another result"
        return Finding(fault, rival=rival)
    return Finding(is_disputed=True, rival=max(dissenters, key=dissenters.__getitem__))
