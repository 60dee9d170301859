"""Lets the sizes in a bucket share one search of a user's kernel, under the `buckets` setting."""

import copy
import logging
from dataclasses import replace
from typing import Any, TypeVar

from tilewright._autotune.kernel import KernelTunable
from tilewright._core.search.buckets import power_of_two
from tilewright._tuner import policy
from tilewright._tuner.policy import Outlook

logger = logging.getLogger("tilewright")

T = TypeVar("T", bound=KernelTunable)

NEEDLESS_SEARCHES = 3  # that buckets would have spared, after which the user is told of them


def shared_if_asked(exact: T) -> T:
    """Give the tunable of a call's bucket, unless buckets are off or its own key has a result."""
    if not policy.uses_buckets() or not _sizes(exact) or policy.lookup(exact):
        return exact
    shared = copy.copy(exact)
    # A winner was checked on some size of its bucket, so it must not pass for an exact key's.
    shared.key = exact.key | {"arguments": _bucketed(exact), "bucketed": True}
    shared.options = replace(
        exact.options, bucket=dict.fromkeys(_sizes(exact), "pow2") | dict(exact.options.bucket)
    )
    shared.space = replace(exact.space, options=shared.options)
    has_times = policy.foresee(shared) is Outlook.TIMES or policy.lookup(shared)
    return shared if has_times else exact  # which is the better key to guess from


def note_search(tunable: KernelTunable) -> None:
    """Warn, once, if a kernel keeps being searched for sizes that could share a bucket."""
    definition = tunable.definition
    searches = definition.searches
    bucket = str([_bucketed(tunable), tunable.key["dtypes"]])
    searches.setdefault(bucket, set()).add(tuple(_sizes(tunable).items()))
    if definition.has_hinted or sum(len(s) - 1 for s in searches.values()) < NEEDLESS_SEARCHES:
        return
    definition.has_hinted = True
    varying = {name for s in searches.values() for name, _ in _not_in_all(s)}
    logger.warning(
        "%s keeps being searched, as its key has %s. With TILEWRIGHT_BUCKETS=1, the sizes up to "
        "each power of two share one search",
        definition.name,
        " and ".join(sorted(varying)),
    )


def _sizes(tunable: KernelTunable) -> dict[str, int]:
    """Find the key's integers, but for those that the author has given a rule."""
    arguments, ruled = tunable.key["arguments"], tunable.options.bucket
    return {n: v for n, v in arguments.items() if type(v) is int and v > 0 and n not in ruled}


def _bucketed(tunable: KernelTunable) -> dict[str, Any]:
    rounded = {name: power_of_two(size) for name, size in _sizes(tunable).items()}
    return dict(tunable.key["arguments"]) | rounded


def _not_in_all(keys: set[tuple[tuple[str, int], ...]]) -> set[tuple[str, int]]:
    sets = [set(key) for key in keys]
    return set.union(*sets) - set.intersection(*sets)
