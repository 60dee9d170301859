"""Every call's path: a key, a look-up and a launch. Everything else happens on a miss."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tilewright._core.settings import fingerprint
from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._gpu.cuda_driver import OtherSMsError
from tilewright._gpu.probe import capturing, probe
from tilewright._torch.machinery import (
    is_intercepted,
    is_watched,
    may_be_intercepted,
    needs_pytorchs_rules,
)
from tilewright._torch.switches import is_deterministic
from tilewright._tuner.choose import choose
from tilewright._tuner.memo import Memo
from tilewright.ops._autocast import switched_off
from tilewright.ops._calls.call import Call, Values
from tilewright.ops._calls.task import SlotTask
from tilewright.ops._custom_ops import can_record
from tilewright.ops._matmul import detours
from tilewright.ops._matmul.plan import OUT
from tilewright.ops._matmul.vendor import Route

_memo: Memo[Route] = Memo()


def run(kind: type[Call], op: str, options: Values, *values: Any) -> Tensor:
    if may_be_intercepted(values[0]):
        result = _intercepted(kind, op, options, values)
        if result is not None:
            return result
    key: Hashable
    try:
        alignments = [None if value is None else value.data_ptr() & 15 for value in values]
        key = (
            op,
            options,
            values[0].numel(),
            is_grad_enabled(),
            is_deterministic(),
            fingerprint(),
            *alignments,
        )
        route = _memo.find(key, values)
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or no tensor at all
        key = route = None
    if route is not None:
        try:
            return route(*values)
        except OtherSMsError:  # that route is the whole card's
            pass
    return _miss(kind, op, options, values, key)


def _miss(kind: type[Call], op: str, options: Values, values: Values, key: Hashable) -> Tensor:
    if (
        is_intercepted(values[0])
        and (result := _intercepted(kind, op, options, values)) is not None
    ):
        return result
    if kind.is_autocast(values[0]):
        return kind.autocast(partial(_without_autocast, kind), op, options, values)
    key, route = _memo.find_for_stream(key, values)
    if route is None:
        call = kind(op, options, values)
        call.check()
        route = _find_route(call, key, options)
        # What is chosen during a capture is a guess, which a later call should replace.
        if key is not None and not capturing(values[0].device):
            _memo.add(key, values, route)
    return route(*values)


# Where no operator stands for a call, torch.compile breaks its graph.
_untraced: Callable[..., Tensor] = torch._disable_dynamo(run)  # type: ignore[attr-defined]


def _intercepted(kind: type[Call], op: str, options: Values, values: Values) -> Tensor | None:
    """None if the call can take its usual way after all."""
    if not is_dynamo_compiling() and needs_pytorchs_rules(values):
        return kind.autocast(partial(_by_pytorchs_rules, kind), op, options, values)
    has_inputs = values[0] is not None and values[1] is not None
    if is_watched(values[0]) and has_inputs and can_record(*values):
        return kind.autocast(kind.record, op, options, values)
    return _untraced(kind, op, options, *values) if is_dynamo_compiling() else None


def _by_pytorchs_rules(kind: type[Call], op: str, options: Values, values: Values) -> Tensor:
    (call := kind(op, options, values)).check()
    return call.plain_route()(*values)


def _without_autocast(kind: type[Call], op: str, options: Values, values: Values) -> Tensor:
    return switched_off(values[0], run, kind, op, options, *values)


def _find_route(call: Call, key: Hashable, options: Values) -> Route:
    first, tensors = call.values[0], call.tensors.values()
    again = partial(run, type(call), call.op, options)
    if key is None or not all(detours.is_plain(t) and not t.is_neg() for t in tensors):
        return _fall_back(call, "tensors without plain strided memory")
    if not call.has_kernels:
        route = _fall_back(call, f"these {first.dtype} tensors")
        return detours.naming_the_type(call.op, call.slots[0], route)
    if (device := probe(first.device)) is None:
        return _fall_back(call, f"tensors on {first.device}")
    if rewriting := call.rewriting():
        before, after = rewriting[0], rewriting[1] or (lambda result: result)
        return lambda *values: after(again(*before(*values)))
    if call.needs_gradient:
        return call.differentiable(partial(run, type(call), call.op))
    if call.is_trivial:
        return call.trivial_route()
    choice = choose(task := call.task(device), first.device)
    route = _chosen_route(call, task, choice.candidate)
    if choice.is_due:
        return detours.until(choice.is_due, route, partial(_memo.forget, key), again)
    return route


def _chosen_route(call: Call, task: SlotTask[Any], candidate: Candidate) -> Route:
    where, problem = call.values[0].device, task.as_given
    if candidate.backend == "torch":
        return task.torch_route(candidate, where)
    plan = task.make_plan(problem, task.config_type.of(candidate))
    launch = program.load(plan, task.device, where)
    allocate = program.allocator(call.result_shape, call.result_dtype, where, call.result_strides)

    def into_new(*values: Any) -> Tensor:
        out = allocate()
        launch(*values[:OUT], out, *values[OUT + 1 :])
        return out

    def into_given(*values: Any) -> Any:
        launch(*values)
        return values[OUT]

    return into_new if call.values[OUT] is None else detours.guard_overlap(into_given, problem)


def _fall_back(call: Call, subject: str) -> Route:
    detours.require_torch(call.op, subject)
    return call.plain_route()
