"""`tilewright.explain`"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tilewright import ops
from tilewright._core import settings
from tilewright._core.bundle import open_store
from tilewright._core.calibration import constants_for
from tilewright._core.errors import ArgumentError
from tilewright._core.model import Price
from tilewright._core.record import Scope
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._explain.explanation import Explanation, Option, Rejection
from tilewright._tuner.choose import choose, rank, store_key
from tilewright._tuner.task import Task
from tilewright.ops._inspection import task_of


def explain(
    op: Callable[..., Any] | str, *args: Any, device: str | None = None, **kwargs: Any
) -> Explanation:
    """What `op(*args, **kwargs)` would run, and why. Prints as a table.

    `op` is a function of `tilewright.ops`, or its name. A new problem is tuned first, unless the
    mode says otherwise; no argument is written to. With a `device` such as "h100", or with tensors
    that are on no GPU, the answer is a prediction and nothing is compiled.
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", None)
    if name not in ops.__all__ or op not in (name, getattr(ops, name)):
        choices = ", ".join(ops.__all__)
        raise ArgumentError(f"explain takes a function of tilewright.ops ({choices}), not {op!r}")
    function = getattr(ops, name)
    try:
        given = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    given.apply_defaults()
    return explain_task(*task_of(function, given.arguments, device))


def explain_task(task: Task, where: torch.device | None) -> Explanation:
    """`where` is None for a card that is not here."""
    config = settings.current()
    scope, source, effort = Scope(config.backends, config.effort), "predicted", config.effort
    chosen, trials = None, {}
    if where is not None:
        choice = choose(task, where)
        record = open_store(config).load(store_key(task))
        chosen, source, trials = choice.candidate, choice.source, record.trials
        if any(s.effort == "exhaustive" and c == chosen for s, c in record.winners.items()):
            effort = "exhaustive"
    options = _options(task, replace(scope, effort=effort), trials)
    failed = {c: trial for c, trial in trials.items() if trial.status is not Status.OK}
    reasons = {c: f"{trial.status.value}: {trial.reason}" for c, trial in failed.items()}
    if "triton" in scope.backends:
        reasons |= {c: f'breaks "{rule}"' for c, rule in task.rejected(effort).items()}
    first = options.pop(chosen or next(iter(options)))
    others = [option for candidate, option in options.items() if candidate not in failed]
    others.sort(key=lambda option: option.measured_us or float("inf"))
    return Explanation(
        str(task),
        task.device.name,
        constants_for(task.device).origin,
        first,
        source,
        tuple(others),
        tuple(Rejection(task.summary(c), dict(c.params), why) for c, why in reasons.items()),
    )


def _options(task: Task, scope: Scope, trials: dict[Candidate, Trial]) -> dict[Candidate, Option]:
    ranking = rank(task, scope)
    ours = [estimate.candidate for estimate in ranking if estimate.candidate.backend == "triton"]
    parts = {}
    if ours:
        price = Price(task.work(ours), task.device, constants_for(task.device))
        parts = dict(zip(ours, price.breakdowns(), strict=True))
    return {
        c: Option(
            task.summary(c),
            c.backend,
            c.family,
            dict(c.params),
            place,
            time_us,
            trials[c].time_us if c in trials and trials[c].samples_us else None,
            *parts.get(c, ()),
        )
        for place, (c, time_us, *_) in enumerate(ranking, start=1)
    }
