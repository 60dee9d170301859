"""A size that varies from call to call is tuned at its bucket, and predicted from there."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from statistics import median
from typing import NamedTuple

from tilewright._core.search.ranking import Estimate
from tilewright._core.trial import Candidate

# With a size of 1, which is a problem of its own, these make a dozen. Up to the last of SIDES a
# size is rounded up, as a tile would round it. Beyond, many waves make all sizes alike, and
# rounding down bounds the memory that a search takes.
SIDES = tuple(16 << doublings for doublings in range(9))
LONG_SIDES = (SIDES[-1], 16384, 131072)
WINNERS_LEAD = 1.01
WORTH_COMPILING = 1.15  # how much faster a kernel must look, for a call to wait for it


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def of_side(size: int) -> int:
    if size > SIDES[-1]:
        return max(side for side in LONG_SIDES if side <= size)
    return size if size == 1 else max(power_of_two(size), SIDES[0])


class Correction(NamedTuple):
    """At a bucket, the measured times were so many times the predicted ones."""

    factors: dict[Hashable, float]  # by `code_of`
    usual: float  # for what was not timed


def correction_of(at_bucket: Iterable[Estimate], times_us: Mapping[Candidate, float]) -> Correction:
    timed = [*islice((e for e in at_bucket if e.candidate in times_us), len(times_us))]
    timed.sort(key=lambda estimate: times_us[estimate.candidate], reverse=True)
    factors = {code_of(e): times_us[e.candidate] / e.time_us for e in timed}  # each one's fastest
    usual = median([factors[e.binary] for e in timed if e.binary] or [*factors.values()])
    return Correction(factors, usual)


def fill_in(ranking: Iterable[Estimate], correction: Correction) -> list[Estimate]:
    """The bucket's times correct `ranking`. What was compiled there has a head start."""
    factors, usual = correction
    corrected = [e._replace(time_us=e.time_us * factors.get(code_of(e), usual)) for e in ranking]
    return sorted(corrected, key=lambda e: e.time_us * (code_of(e) in factors or WORTH_COMPILING))


def best_with(ranking: Sequence[Estimate], codes: Collection[Hashable]) -> list[Estimate]:
    """Each of `codes` gets its first place, if it has one."""
    found: dict[Hashable, Estimate] = {}
    for estimate in ranking:
        if (code := code_of(estimate)) in codes:
            found.setdefault(code, estimate)
            if len(found) == len(codes):
                break  # so that the rest of the ranking is never made
    return [*found.values()]


def code_of(estimate: Estimate) -> Hashable:
    return estimate.binary or estimate.candidate
