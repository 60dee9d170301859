"""Runs a call of an op: makes a key, looks its route up and launches."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, float32, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tilewright._core import settings, workload_log
from tilewright._core.errors import ArgumentError, NoKernelError, NotTunedError
from tilewright._core.log import warn_once
from tilewright._core.settings import fingerprint
from tilewright._gpu.cuda_driver import OtherSMsError
from tilewright._gpu.probe import capturing, probe
from tilewright._torch.machinery import (
    is_intercepted,
    is_watched,
    may_be_intercepted,
    needs_pytorchs_rules,
    untraced,
)
from tilewright._torch.symbolic import without_guards
from tilewright._tuner import policy
from tilewright._tuner.buckets import choose, workload_entry
from tilewright._tuner.memo import Memo
from tilewright._tuner.op import pytorchs_own
from tilewright._tuner.predict import unloaded
from tilewright._tuner.task import Route, Task
from tilewright._tuner.tunable import Choice
from tilewright.ops._framework.autocast import switched_off
from tilewright.ops._framework.call import Call, Values
from tilewright.ops._framework.operators import Arguments, define_operator
from tilewright.ops._framework.routes import chosen_route
from tilewright.ops._framework.watching import counting_misses, note_search, tallying

logger = logging.getLogger("tilewright")

CALLS: dict[str, type[Call]] = {}  # by the public function's name

_memo: Memo[Route] = Memo()


class Indirect(partial[Any]):
    """A route that may come back to `run`, and so needs the settings that it was found under."""


class ForOneCall(Indirect):
    """The route of a guess that a capture has forced, which a later call should replace."""


def run(kind: type[Call], op: str, options: Values, *values: Any) -> Any:
    """Run one call of a public function."""
    if (
        may_be_intercepted(values[0])
        and (result := _intercepted(kind, op, options, values)) is not None
    ):
        return result
    key: Hashable
    try:
        key = _key(kind, op, options, values[0], values[1])
        route = _memo.find(key, values)
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or no tensor at all
        key = route = None
    if route is not None:
        try:
            return route(*values)
        except OtherSMsError:  # that route is the whole card's
            pass
    return _first_call(kind, op, options, values, key)


def route_of(kind: type[Call], op: str, options: Values, values: Values) -> Route:
    """Find the route that `run` would take, for plain tensors outside autocast."""
    key = _key(kind, op, options, values[0], values[1])
    return _memo.find(key, values) or _new_route(kind, op, options, values, key)


def _key(kind: type[Call], op: str, options: Values, first: Any, second: Any) -> Hashable:
    return (
        op,
        options,
        first.numel(),
        second is None or second.numel(),
        first.dtype is float32 and kind.uses_tf32(),
        is_grad_enabled(),
        kind.must_repeat(),
        fingerprint(),
    )


def define(kind: type[Call], function: Callable[..., Any], op: str = "") -> None:
    """Make a function known to `explain`, and to PyTorch as an operator."""
    op = op or function.__name__

    def checked(arguments: Arguments) -> Call:
        with without_guards((call := kind.of(op, arguments)).values):
            call.check()
        return call

    def differentiable(arguments: Arguments) -> Any:
        call = checked(arguments)
        return listed(call.differentiable(partial(run, kind, op))(*call.values))

    def listed(results: Any) -> Any:
        return [results] if kind.returns_list and isinstance(results, Tensor) else results

    CALLS[op] = kind
    returns = "Tensor[]" if kind.returns_list else f"({', '.join(['Tensor'] * len(kind.outputs))})"
    define_operator(
        f"{op}({kind.parameters}, str varying='') -> {returns}",
        function,
        lambda arguments: listed(checked(arguments).empty_results()),
        lambda arguments: kind.of(op, arguments).flops(),
        differentiable,
        (*kind.cast_by_autocast, *kind.addends),
        not kind.follows_strides,
        kind.may_come_strided,
    )


def _first_call(kind: type[Call], op: str, options: Values, values: Values, key: Hashable) -> Any:
    if (
        is_intercepted(values[0])
        and (result := _intercepted(kind, op, options, values)) is not None
    ):
        return result
    if kind.is_autocast(values):
        return kind.autocast(partial(_without_autocast, kind), op, options, values)
    return _new_route(kind, op, options, values, key)(*values)


def _new_route(kind: type[Call], op: str, options: Values, values: Values, key: Hashable) -> Route:
    key, route = _memo.find_for_stream(key, tensors := values[: len(kind.slots)])
    if route is None:
        (call := kind(op, options, values)).check()
        route = _find_route(call, key, options)
        if key is not None and not isinstance(route, ForOneCall):
            _memo.add(key, tensors, route, every_stride=kind.follows_strides)
    return route


# Where no operator stands for a call, torch.compile breaks its graph.
_untraced = untraced(run)


def _intercepted(kind: type[Call], op: str, options: Values, values: Values) -> Any:
    """Run a call under a tracer, mode or transform. None means that it can take its usual way."""
    if not is_dynamo_compiling() and needs_pytorchs_rules(values):
        return kind.autocast(partial(_by_pytorchs_rules, kind), op, options, values)
    if is_watched(values[0]) and kind.has_operator(options, values):
        return kind.autocast(kind.call_operator, op, options, values)
    return _untraced(kind, op, options, *values) if is_dynamo_compiling() else None


def _by_pytorchs_rules(kind: type[Call], op: str, options: Values, values: Values) -> Any:
    (call := kind(op, options, values)).check()
    return switched_off(values[0], call.plain_route(), *values)


def _without_autocast(kind: type[Call], op: str, options: Values, values: Values) -> Any:
    return switched_off(values[0], run, kind, op, options, *values)


def _find_route(call: Call, key: Hashable, options: Values) -> Route:
    first, again = call.values[0], partial(run, type(call), call.op, options)
    plain_types = (Tensor, torch.nn.Parameter)
    if key is None or any(type(t) not in plain_types or t.is_neg() for t in call.tensors.values()):
        return _fall_back(call, "tensors without plain strided memory")
    if not call.has_kernels:
        route = _fall_back(call, f"these {first.dtype} tensors")
        return partial(_naming_the_type, call.op, call.slots[0], route)
    if (device := probe(first.device)) is None:
        return _fall_back(call, f"tensors on {first.device}")
    if rewriting := call.rewriting():
        before, after = rewriting[0], rewriting[1] or (lambda result: result)
        return Indirect(lambda *values: after(again(*before(*values))))
    if call.needs_gradient:
        return call.differentiable(partial(run, type(call), call.op))
    if call.is_trivial:
        return call.trivial_route()
    if steps := call.route_through_others():
        return Indirect(steps)
    if settings.current().batch_invariant and not call.can_be_invariant:
        warn_once(f"batch_invariant does not cover this call of {call.op}, whose bits may vary")
    task = call.task(device)
    choice, route = _choose(call, task)
    if choice.source == "measured":
        note_search(task)
    if choice.is_miss:
        route = counting_misses(route)
    if workload_log.is_on():
        route = tallying(route, workload_log.note(workload_entry(task)))
    if choice.is_provisional:
        return ForOneCall(route)
    return _until(choice.is_due, key, route, again) if choice.is_due else route


def _choose(call: Call, task: Task[Any]) -> tuple[Choice, Route]:
    try:
        choice = choose(task, call.values[0].device)
        return choice, chosen_route(call, task, choice.candidate)
    except NoKernelError as error:
        if isinstance(error, NotTunedError) and call.is_optional:
            warn_once(f"no result is stored for {task}, so PyTorch runs it")
        elif policy.may_fall_back() and not call.is_batch_invariant:
            logger.warning("%s: %s; serving PyTorch's own", task, error)
        else:
            raise
    choice = unloaded(pytorchs_own(task), is_miss=True)
    return choice, chosen_route(call, task, choice.candidate)


def _until(is_due: Callable[[], bool], key: Hashable, route: Route, again: Route) -> Route:
    """Make a route that gives way to a search, once its candidates have compiled."""
    calls = count()

    def meanwhile(*values: Any) -> Any:
        if not next(calls) or not is_due() or capturing(values[0].device):
            return route(*values)
        _memo.forget(key)
        return again(*values)

    return Indirect(meanwhile)


def _fall_back(call: Call, subject: str) -> Route:
    if call.is_batch_invariant:
        raise NoKernelError(
            f"{call.op}: no Triton kernel can run on {subject}, and batch_invariant needs one"
        )
    if "torch" not in settings.current().backends and not policy.may_fall_back():
        raise NoKernelError(
            f"{call.op}: no Triton kernel can run on {subject}; "
            "add torch to the backends setting to fall back on PyTorch"
        )
    return call.plain_route()


def _naming_the_type(op: str, name: str, route: Route, *values: Any) -> Any:
    try:
        return route(*values)
    except RuntimeError as error:
        is_cudnns_refusal = "not supported for" in str(error)
        if not (isinstance(error, NotImplementedError) or is_cudnns_refusal):
            raise
        found = f"has dtype {values[0].dtype}, which PyTorch does not take here either"
        raise ArgumentError(f"{op}: `{name}` {found}: {error}") from None
