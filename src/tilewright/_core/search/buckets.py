"""A size that varies from call to call is tuned at its bucket, and predicted from there."""

from collections.abc import Hashable, Mapping, Sequence
from statistics import median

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


def fill_in(
    ranking: Sequence[Estimate], at_bucket: Sequence[Estimate], times_us: Mapping[Candidate, float]
) -> list[Estimate]:
    """The bucket's times correct `ranking`. What was compiled there has a head start."""
    timed = [estimate for estimate in at_bucket if estimate.candidate in times_us]
    timed.sort(key=lambda estimate: times_us[estimate.candidate], reverse=True)
    factors = {_code(e): times_us[e.candidate] / e.time_us for e in timed}  # each one's fastest
    usual = median([factors[e.binary] for e in timed if e.binary] or [*factors.values()])
    corrected = [e._replace(time_us=e.time_us * factors.get(_code(e), usual)) for e in ranking]
    return sorted(corrected, key=lambda e: e.time_us * (_code(e) in factors or WORTH_COMPILING))


def _code(estimate: Estimate) -> Hashable:
    return estimate.binary or estimate.candidate
