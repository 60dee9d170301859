"""`replay` scores today's model and search on a sweep."""

import inspect
from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import repeat

from tilewright._core import settings
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import Price
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.replay import Score, score
from tilewright._sweeps.files import Sweep
from tilewright.ops._gemm.task import estimate_of


def replay(sweep: Sweep, effort: str = "default") -> Score:
    """The model ranks all that the sweep holds; the search keeps to what its effort offers."""
    constants, configs = constants_for(sweep.device), [*map(sweep.task.config_type.of, sweep.timed)]
    times_us = Price(sweep.work(), sweep.device, constants).time_us
    order = times_us.argsort(kind="stable")
    ranking: list[Estimate] = [estimate_of(configs[i], float(times_us[i])) for i in order]
    offered = set() if sweep.is_plain else set(sweep.task.space(effort).members)
    searched = [
        estimate for estimate, i in zip(ranking, order, strict=True) if configs[i] in offered
    ]
    return score(sweep.trials, ranking, searched or ranking, effort, constants.uncertainty)


def host_times(sweep: Sweep, effort: str) -> dict[str, float]:
    """These are measured here: generating the space, and then pricing and sorting it."""
    task = sweep.task
    uncached = inspect.unwrap(task.space_of)
    steps: dict[str, Callable[[], object]] = {
        "space_ms": partial(uncached, task.problem, task.device, effort),
        "ranking_ms": partial(task.rank, settings.BACKENDS, effort),
    }
    return {name: 1e3 * median(repeat(step, number=1, repeat=9)) for name, step in steps.items()}
