"""Judges a config's result by the other configs' results, where there is no reference."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple

from tilewright._core.trial import Candidate


class Relation(Enum):
    """Of one result to another."""

    SAME = "same"
    PART = "part"  # equal where it writes, but the other writes more
    WHOLE = "whole"
    DIFFERENT = "different"


class Verdict(NamedTuple):
    fault: str | None = None
    contested: bool = False  # results differ, and none has a majority


def vote(
    leader: Candidate,
    votes: Mapping[Candidate, int],
    compare: Callable[[Candidate, Candidate], Relation],
) -> Verdict:
    """`votes` has a config for each distinct result, with the number of configs that give it."""
    relations = {other: compare(leader, other) for other in votes}
    for other, relation in relations.items():
        if relation is Relation.PART:
            return Verdict(f"it writes only part of what {other} writes")
    voters = {c: count for c, count in votes.items() if relations[c] is not Relation.WHOLE}
    total = sum(voters.values())
    dissenters = {c: n for c, n in voters.items() if relations[c] is Relation.DIFFERENT}
    if 2 * sum(dissenters.values()) < total:
        return Verdict()
    # Boyer and Moore's count finds a majority in one pass; every comparison costs launches.
    rival, lead = leader, 0
    for other, count in dissenters.items():
        lead += count if lead and compare(rival, other) is Relation.SAME else -count
        if lead < 0:
            rival, lead = other, -lead
    agreeing = sum(n for c, n in dissenters.items() if compare(rival, c) is Relation.SAME)
    if 2 * agreeing > total:
        return Verdict(f"{agreeing} of {total} configs, such as {rival}, agree on another result")
    return Verdict(contested=True)
