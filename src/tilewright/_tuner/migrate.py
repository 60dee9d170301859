"""Finds what release 0.1 stored under another key or form, and gives it as today's.

No other module knows of those forms. Each function here freezes one of them, so leave its recipe
as it is when today's keys change.
"""

import copy
import re
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from tilewright._core import settings
from tilewright._core.store.entry import Entry, Key, Scope
from tilewright._core.store.folder import Store
from tilewright._torch.backward import is_in_backward
from tilewright._tuner.keys import builds_key

if TYPE_CHECKING:
    from tilewright._autotune.kernel import KernelTunable
    from tilewright._tuner.op import OpTunable
    from tilewright._tuner.tunable import Tunable

DIGEST = re.compile(r"\b[0-9a-f]{16}\b")
NEWER_FIELDS = {"explored", "bucketed", "bitwise"}  # no old key has one


def updated(entry: Entry, tunable: "Tunable", store: Store, is_read_only: bool) -> Entry:
    """Add to an entry what an earlier release has stored for the same call."""
    front: Any = tunable
    if hasattr(tunable, "call") and store.persists:
        return _under_an_old_key(entry, front, store, is_read_only)
    if is_read_only and not entry.winners and entry.key["op"] == "matmul" and is_in_backward():
        return _gradient_in_another_form(front, store) or entry
    return entry


def recorded_grids(grids: dict[str, Any], tuner: Any) -> dict[str, Any]:
    """Rename the functions in a workload's table of grids, whose digests covered comments too."""
    from tilewright._triton.source import describe

    digests: dict[str, str] = {}
    for config in tuner.configs:
        for value in config.kwargs.values():
            old, new = (DIGEST.findall(str(name(value))) for name in (_describe, describe))
            digests.update(zip(old, new, strict=True))
    return {
        DIGEST.sub(lambda found: digests.get(found[0], found[0]), cell): grid
        for cell, grid in grids.items()
    }


# A user's kernel: its key used to name torch's version, and comments used to count as code.


def _under_an_old_key(
    entry: Entry, kernel: "KernelTunable", store: Store, is_read_only: bool
) -> Entry:
    """Copy a result to today's key, where it outlives an edit to a comment, and this torch."""
    if store.ships(entry.key) or (entry.winners and not settings.current().bundle):
        return entry
    if store.is_empty() or kernel.key.keys() & NEWER_FIELDS:
        return entry
    old_keys = [kernel.key | builds_key(), _key_with_comments(kernel)]
    for old_key in sorted(old_keys, key=store.ships, reverse=True):  # a bundle overrules the folder
        old, is_shipped = store.load(old_key), store.ships(old_key)
        if old.winners and (is_shipped or not entry.winners):
            found = _renamed(old, kernel)
            if is_shipped or is_read_only:
                return entry.overlaid(found)
            return store.update(entry.key, found.overlaid)
    return entry


def _key_with_comments(kernel: "KernelTunable") -> Key:
    call, options = kernel.call, kernel.options
    values = {name: _describe(options.bucketed(name, v)) for name, v in call.key_values().items()}
    checks = (options.verify, *sorted(options.scratch))
    fields = _old_code_fields(call.tuner, call.jit, checks) | {"arguments": values}
    return kernel.key | fields | builds_key()


@lru_cache(maxsize=256)
def _old_code_fields(tuner: Any, jit: Any, checks: tuple[Any, ...]) -> Key:
    from tilewright._triton import jit as layers, source

    heuristics = [_describe([*values.items()]) for values in layers.heuristics_of(tuner)]
    return {
        "source": source.digest([source.source_digest(jit, code_of=source.text_of), *heuristics]),
        "do_bench": _describe(layers.do_bench_of(tuner)),
        "verify": _describe(checks),
    }


def _renamed(old: Entry, kernel: "KernelTunable") -> Entry:
    """Rename the configs that hold a function, since its digest is a part of their names."""
    space = kernel.space
    old_space = replace(
        space,
        listed=[_as_described(config) for config in space.listed],
        offered=[_as_described(config) for config in space.configs.values()],
    )
    names = dict(zip(old_space.configs, space.configs, strict=False))
    old_digests, digests = (each.scope("default").configs.split() for each in (old_space, space))
    new_digests = dict(zip(old_digests, digests, strict=True))

    def new_scope(scope: Scope) -> Scope:
        return replace(
            scope, configs=" ".join(new_digests.get(d, d) for d in scope.configs.split())
        )

    trials = [replace(trial, candidate=names.get(c, c)) for c, trial in old.trials.items()]
    return Entry(
        kernel.key,
        {trial.candidate: trial for trial in trials},
        {new_scope(scope): names.get(c, c) for scope, c in old.winners.items()},
        frozenset(map(new_scope, old.disputed)),
        old.editions,
    )


def _as_described(config: Any) -> Any:
    stand_in = copy.copy(config)
    stand_in.kwargs = {name: _describe(value) for name, value in config.kwargs.items()}
    return stand_in


def _describe(value: Any) -> Any:
    from tilewright._triton import source  # imports Triton

    return source.describe(value, code_of=source.text_of)


# A linear layer's backward pass: two of its products used to have other forms.


def _gradient_in_another_form(op: "OpTunable", store: Store) -> Entry | None:
    """Let a frozen store's product stand for today's form of it.

    A weight's gradient was computed transposed, and an input's had the sum with other gradients
    folded in. The old winner runs if today's space has it, and otherwise the model's first pick.
    """
    task, problem = op.task, op.task.problem
    if problem.bias or problem.residual or problem.batch > 1:
        return None
    out = problem.out
    transposed = partial(replace, a=problem.b.transposed, b=problem.a.transposed)
    forms = [transposed(problem, out=out.dense(out.dtype, out.transposed.shape))]
    forms.append(replace(problem, residual=out))
    for form in forms:
        old = store.load(op.key | type(task)(form, task.device).key())
        if old.winners:
            return _with_todays_candidates(old, op)
    return None


def _with_todays_candidates(old: Entry, op: "OpTunable") -> Entry:
    trials, winners = {}, {}
    for scope, winner in old.winners.items():
        ranking = op.task.rank(scope.backends, scope.effort)
        alike = [e.candidate for e in ranking if e.candidate.backend == winner.backend]
        if alike:
            candidate = winners[scope] = winner if winner in alike else alike[0]
            trials[candidate] = replace(old.trials[winner], candidate=candidate)
    return Entry(op.key, trials, winners)
