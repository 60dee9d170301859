"""`tilewright.explain` joins the model's ranking with the stored trials."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, overload

import torch

from tilewright import ops
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import Price
from tilewright._core.search.ranking import Estimate
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._explain.explanation import Explanation, Option, Rejection
from tilewright._tuner import policy
from tilewright._tuner.buckets import recall
from tilewright._tuner.keys import store_key
from tilewright._tuner.op import OpSpace
from tilewright._tuner.task import Task
from tilewright.ops._framework.inspection import task_of

if TYPE_CHECKING:  # which imports Triton
    from tilewright._explain.kernel import KernelExplanation


class Kernel(Protocol):
    """A Triton kernel, with any decorators."""

    arg_names: list[str]


@overload
def explain(op: Kernel) -> "KernelExplanation": ...
@overload
def explain(
    op: Callable[..., Any] | str, *args: Any, device: str | None = None, **kwargs: Any
) -> Explanation: ...
def explain(op: Any, *args: Any, device: str | None = None, **kwargs: Any) -> Any:
    """Say what `op(*args, **kwargs)` would run, and why. It prints as a table.

    `op` is a function of `tilewright.ops`, or its name. A new problem is tuned first, unless the
    mode says otherwise; no argument is written to. With a `device` such as "h100", or with tensors
    that are on no GPU, the answer is a prediction and nothing is compiled.

    `op` may also be a tuned kernel of your own, with no arguments. Its stored results are shown.
    """
    if hasattr(op, "arg_names") and hasattr(op, "run"):
        from tilewright._explain.kernel import explain_kernel

        if args or kwargs or device:
            raise ArgumentError("explain takes a kernel alone, and shows every key that is tuned")
        return explain_kernel(op)
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if name not in dir(ops) or op not in (name, getattr(ops, name)):
        choices = ", ".join(dir(ops))
        raise ArgumentError(
            f"explain takes a function of tilewright.ops ({choices}) or a Triton kernel, not {op!r}"
        )
    function = getattr(ops, name)
    try:
        given = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    given.apply_defaults()
    return explain_task(*task_of(name, given.arguments, device))


def explain_task(task: Task[Any], where: torch.device | None) -> Explanation:
    """Explain a task's choice. `where` is None for a card that is not here."""
    with policy.repeatable_model(task.must_repeat()):
        return _explain(task, where)


def _explain(task: Task[Any], where: torch.device | None) -> Explanation:
    config = settings.current()
    backends, effort, source = config.backends, config.effort, "predicted"
    chosen, trials = None, {}
    if where is not None:
        choice = recall(task, where)
        backends = (
            ("torch",) if choice.is_miss and choice.candidate.backend == "torch" else backends
        )
        entry = policy.open_store().load(store_key(task))
        chosen, source, trials = choice.candidate, choice.source, entry.trials
        if any(s.effort == "exhaustive" and c == chosen for s, c in entry.winners.items()):
            effort = "exhaustive"
    ranking = list(OpSpace(task, backends, effort).seeds())
    if chosen and all(estimate.candidate != chosen for estimate in ranking):
        ranking += task.estimates([chosen])  # a stored winner need not be on offer today
    options = _options(task, ranking, trials)
    failed = {c: trial for c, trial in trials.items() if trial.status is not Status.OK}
    reasons = {c: f"{trial.status.value}: {trial.reason}" for c, trial in failed.items()}
    if "triton" in backends:
        reasons |= {c: f'breaks "{rule}"' for c, rule in task.rejected(effort).items()}
    first = options.pop(chosen or next(iter(options)))
    others = [option for candidate, option in options.items() if candidate not in failed]
    others.sort(key=lambda option: option.measured_us or float("inf"))
    summary, card = task.problem.summary, task.device
    rejected = tuple(Rejection(summary(c), dict(c.params), why) for c, why in reasons.items())
    origin = constants_for(card).origin
    return Explanation(str(task), card.name, origin, first, source, tuple(others), rejected)


def _options(
    task: Task[Any], ranking: list[Estimate], trials: dict[Candidate, Trial]
) -> dict[Candidate, Option]:
    ours = [estimate.candidate for estimate in ranking if estimate.candidate.backend == "triton"]
    parts = {}
    if ours and (work := task.work(ours)):
        price = Price(work, task.device, constants_for(task.device))
        parts = dict(zip(ours, price.breakdowns(), strict=True))
    options = {}
    for place, (c, predicted_us, *_) in enumerate(ranking, start=1):
        measured_us = trials[c].time_us if c in trials and trials[c].samples_us else None
        identity = (task.problem.summary(c), c.backend, c.family, dict(c.params))
        options[c] = Option(*identity, place, predicted_us, measured_us, *parts.get(c, ()))
    return options
