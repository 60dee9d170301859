"""Keeps count of an op's calls: for `stats`, for a recording, and for one hint."""

import logging
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from itertools import count
from typing import Any

from tilewright._core import settings
from tilewright._core.counts import COUNTS
from tilewright._core.workload_log import Tally
from tilewright._torch.backward import is_in_backward
from tilewright._torch.layer_names import names_of_caller
from tilewright._tuner import policy
from tilewright._tuner.task import Route, Task

logger = logging.getLogger("tilewright")

NAMED_CALLS = 1024  # by then every layer has had its turn, and finding a name takes a while
SEARCHES_BEFORE_HINT = 4

_searches: Counter[Hashable] = Counter()  # by problem, with its rows left out


def counting_misses(route: Route) -> Route:
    def counted(*values: Any) -> Any:
        COUNTS.misses += 1
        return route(*values)

    return counted


def tallying(route: Route, tally: Tally) -> Route:
    calls = count()

    def tallied(*values: Any) -> Any:
        tally.calls += 1
        if next(calls) < NAMED_CALLS:
            with suppress(RuntimeError, TypeError):  # recording must not stop the program
                tally.layers.update(dict.fromkeys(names_of_caller(values)))
        return route(*values)

    return tallied


def note_search(task: Task[Any]) -> None:
    """Give one hint in a process, if a layer keeps being searched for new row counts."""
    config, problem = settings.current(), task.problem
    has_hinted = SEARCHES_BEFORE_HINT in _searches.values()
    if has_hinted or policy.uses_buckets() or config.varying or (problem.rows or 0) < 2:
        return
    if is_in_backward():  # a weight's gradient has the weight's rows, not the input's
        return
    layer = (task.op, problem.with_rows(2), config.backends, config.store)
    _searches[layer] += 1
    if _searches[layer] == SEARCHES_BEFORE_HINT:
        logger.warning(
            "%s has the %dth row count that has been searched for these weights. Set "
            "TILEWRIGHT_BUCKETS=1, or settings(buckets=True), and similar counts share one search",
            task,
            SEARCHES_BEFORE_HINT,
        )
