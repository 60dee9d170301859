"""`warm_up` compiles and loads every kernel that a bundle's results will launch on this card."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.launch import Plan
from tilewright._core.search import buckets
from tilewright._core.search.ranking import Estimate
from tilewright._core.store.bundle import open_bundle
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import UNREADABLE, holds_on
from tilewright._core.trial import CandidateError, PatchError
from tilewright._gpu import program
from tilewright._gpu.pool import POOL
from tilewright._gpu.probe import current_gpu, probe
from tilewright._tuner import policy
from tilewright._tuner.buckets import HERE, shipped, shipped_ranking, vendors_of
from tilewright._tuner.keys import platform_key, store_key
from tilewright._tuner.op import OpTunable
from tilewright._tuner.task import Task
from tilewright.ops._framework.registry import problem_of, task_for_problem

logger = logging.getLogger("tilewright")

# A config may compile differently for fewer rows than its tile has, and by what divides the rows.
FEW_ROWS = (8, *range(16, 129, 16))
STEPS = (0, -1, -2, -4, -8, 1)

IsSeen = Callable[[Plan], bool]


def warm_up() -> None:
    """Compile and load the bundle's winners for the current GPU, in parallel.

    With no bundle set, it takes the store's. Afterwards no op waits for the compiler in `serve` or
    `frozen` mode. A bundle that cannot be read raises here, whatever the mode.
    """
    config, where = settings.current(), current_gpu() or torch.device("cpu")
    shipped = [entry for path in config.bundle for entry in open_bundle(path)]
    entries = shipped if config.bundle else [*policy.open_store().entries()]
    if (device := probe(where)) is None:
        return
    if not device.interpreted:
        POOL.start()
    here = platform_key(device)
    ours = [entry for entry in entries if holds_on(entry.key, here)]
    if config.bundle and not ours:
        builds = f"Triton {here['triton'].partition('+')[0]} and torch {here['torch']}"
        named = " or ".join(map(str, config.bundle))
        logger.warning("%s has no result for %s with %s", named, device.name, builds)
    plans = []
    # What is read and priced here is kept for a server's calls, if it is under their settings.
    pinned = nullcontext() if policy.keeps_to_store() else settings.overriding(mode="frozen")
    with pinned, policy.repeatable_model(must_repeat=False):
        for plan in plans_of(ours, device):
            plans.append(plan)
            program.start_compiling(plan, device)
    for plan in plans:
        try:
            program.load(plan, device, where)
        except PatchError:
            pass  # the patch has warned
        except CandidateError as error:
            logger.warning("%s cannot be loaded: %s", plan.launches[-1].kernel, error)


def plans_of(entries: list[Entry], device: Device) -> Iterator[Plan]:
    """Yield the plans that the entries lead to, each with kernels that none before it has."""
    seen: set[Hashable] = {()}
    for plan in _all_plans(entries, device, lambda plan: _kernels(plan, device) in seen):
        if (kernels := _kernels(plan, device)) not in seen:
            seen.add(kernels)
            yield plan


def _kernels(plan: Plan, device: Device) -> Hashable:
    return tuple(launch.spec(device.target) for launch in plan.launches)


def _all_plans(entries: list[Entry], device: Device, is_seen: IsSeen) -> Iterator[Plan]:
    """Yield the winners' plans, and then those of the sizes in between, while the first compile.

    The slowest to compile lead, or the other cores would end up waiting for them.
    """
    found = []
    for entry in sorted(entries, key=lambda entry: -entry.best.compile_s if entry.best else 0):
        task = _task(entry, device)
        for scope in entry.winners:
            if task and scope.effort in settings.EFFORTS:
                with _as_tuned(scope):
                    choice = policy.lookup(OpTunable(task, HERE))
                if choice:
                    found.append((task, scope))
                    yield task.plan(choice.candidate)
    served = []
    for task, scope in found:
        with _as_tuned(scope):
            results = shipped(task)
            plans = list(_between_buckets(task, results.winners, is_seen)) if results else []
        if results:
            served.append((task, results.winners, scope))
        yield from plans
    for task, winners, scope in served:  # priced ahead, while the last kernels compile
        with _as_tuned(scope):
            for rows in task.typical_rows(winner.candidate for winner in winners):
                shipped_ranking(task.with_rows(rows), winners)


def _as_tuned(scope: Scope) -> AbstractContextManager[None]:
    return settings.overriding(backends=scope.backends, effort=scope.effort)


def _task(entry: Entry, device: Device) -> Task[Any] | None:
    """Rebuild an entry's task. It has none for a user's kernel, or another version of an op."""
    with suppress(*UNREADABLE):
        op = entry.key["op"]
        task: Task[Any] = task_for_problem(op, problem_of(op, entry.key["problem"]), device)
        return task if store_key(task) == entry.key else None
    return None


def _between_buckets(bucket: Task[Any], winners: list[Estimate], is_seen: IsSeen) -> Iterator[Plan]:
    if (rows := bucket.problem.rows or 0) < 2:
        return
    sizes = {size + step for size in (*FEW_ROWS, rows) for step in STEPS}
    least = rows // 2 if rows > buckets.SIDES[0] else 1
    for task in (bucket.with_rows(size) for size in sorted(sizes) if least < size <= rows + 1):
        if task.bucket(task.problem.row_axis).problem != bucket.problem:
            continue
        # Ranking is the slow part. A size that PyTorch can take runs nothing but these.
        vendors = vendors_of(task)
        plans = map(task.plan, [*vendors, *(winner.candidate for winner in winners)])
        if not (vendors and all(map(is_seen, plans))):
            for estimate in shipped_ranking(task, winners):
                yield task.plan(estimate.candidate)
