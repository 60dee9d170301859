"""Every call's path: a key, a look-up and a launch. Everything else happens on a miss."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tilewright._core.device import Device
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
from tilewright._torch.switches import is_deterministic, products_use_tf32
from tilewright._tuner.choose import choose
from tilewright._tuner.memo import Memo
from tilewright.ops._autocast import switched_off
from tilewright.ops._matmul import custom_ops, detours, vendor
from tilewright.ops._matmul.config import Config
from tilewright.ops._matmul.gradient import differentiable
from tilewright.ops._matmul.plan import make_plan
from tilewright.ops._matmul.problem import Matmul, Operand
from tilewright.ops._matmul.request import Multiply, Request
from tilewright.ops._matmul.task import MatmulTask
from tilewright.ops._matmul.tensors import describe
from tilewright.ops._matmul.vendor import Route

_memo: Memo[Route] = Memo()


def multiply(
    op: str,
    activation: str | None,
    out_dtype: torch.dtype | None,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    if may_be_intercepted(a):
        request = Request(op, activation, out_dtype, a, b, bias, residual, out, alpha, beta)
        if (result := _intercepted(request)) is not None:
            return result
    key: Hashable
    tensors = (a, b, bias, residual, out)
    try:
        key = (
            op,
            activation,
            out_dtype,
            a.numel(),
            b.numel(),
            a.data_ptr() & 15,
            b.data_ptr() & 15,
            None if bias is None else bias.data_ptr() & 15,
            op == "addmm" and (_scale(alpha), _scale(beta)),
            None if residual is None else residual.data_ptr() & 15,
            None if out is None else out.data_ptr() & 15,
            a.dtype is float32 and products_use_tf32(),
            is_grad_enabled(),
            is_deterministic(),
            fingerprint(),
        )
        route = _memo.find(key, tensors)
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or no tensor at all
        key = route = None
    if route is not None:
        try:
            return route(a, b, bias, residual, out, alpha, beta)
        except OtherSMsError:  # that route is the whole card's
            pass
    return _miss(Request(op, activation, out_dtype, a, b, bias, residual, out, alpha, beta), key)


def _miss(request: Request, key: Hashable) -> Tensor:
    a, out = request.a, request.out
    if is_intercepted(a) and (result := _intercepted(request)) is not None:
        return result
    if detours.is_autocast(request):
        return detours.autocast(lambda cast: switched_off(a, multiply, *cast), request)
    key, route = _memo.find_for_stream(key, request.slots)
    if route is None:
        request.check()
        if out is not None and out.shape != request.result_shape:
            out.resize_(request.result_shape)
            return multiply(*request)
        route = _find_route(request, key)
        # What is chosen during a capture is a guess, which a later call should replace.
        if key is not None and not capturing(a.device):
            _memo.add(key, request.slots, route)
    return route(*request[3:])


# Where no operator stands for a call, torch.compile breaks its graph.
_untraced: Multiply = torch._disable_dynamo(multiply)  # type: ignore[attr-defined]


def _intercepted(request: Request) -> Tensor | None:
    """None if the call can take its usual way after all."""
    if not is_dynamo_compiling() and needs_pytorchs_rules(request.slots):
        return detours.autocast(_by_pytorchs_rules, request)
    if is_watched(request.a) and custom_ops.can_record(request):
        return detours.autocast(custom_ops.record, request)
    return _untraced(*request) if is_dynamo_compiling() else None


def _by_pytorchs_rules(request: Request) -> Tensor:
    request.check()
    return switched_off(request.a, detours.plain_route(request), *request[3:])


def _scale(factor: float) -> tuple[type, bool, bool]:
    return type(factor), factor == 0, factor == 1


def _find_route(request: Request, key: Hashable) -> Route:
    """The route must not hold on to the request: that would keep its tensors alive."""
    header = request[:3]
    a, tensors = request.a, request.tensors
    if key is None or not all(map(detours.is_plain, tensors.values())):
        return _fall_back(request, "tensors without plain strided memory")
    if a.dtype not in program.DTYPE_NAMES or any(t.is_neg() for t in tensors.values()):
        route = _fall_back(request, f"these {a.dtype} tensors")
        return detours.naming_the_type(request.op, request.name("a"), route)
    if (device := probe(a.device)) is None:
        return _fall_back(request, f"tensors on {a.device}")
    if request.needs_gradient:
        return lambda *values: differentiable(multiply, Request(*header, *values))
    if request.is_trivial:
        return lambda *values: detours.without_product(Request(*header, *values))
    if (task := task_for(request, device)) is None:
        return lambda *values: detours.flattened(multiply, Request(*header, *values))

    choice = choose(task, a.device)
    problem, candidate = task.as_given, choice.candidate
    if candidate.backend == "torch":
        route = _vendor_route(request, candidate)
    else:
        route = _kernel_route(request, problem, Config.of(candidate), device)
    if request.out is not None:
        route = detours.guard_overlap(route, problem)
    if choice.is_due:
        forget, again = partial(_memo.forget, key), partial(multiply, *header)
        return detours.until(choice.is_due, route, forget, again)
    return route


def task_for(request: Request, device: Device) -> MatmulTask | None:
    """None if an operand would have to be copied to be seen as a matrix."""
    tensors = request.tensors
    if request.beta == 0:
        del tensors["bias"]  # never read, so that its NaNs do not spread
    views = {role: view for role in tensors if (view := request.view(role)) is not None}
    if views.keys() != tensors.keys():
        return None
    operands = {role: describe(view) for role, view in views.items()}
    views.pop("out", None)
    return MatmulTask(_problem(request, operands, device), device, views)


def _problem(request: Request, operands: dict[str, Operand], device: Device) -> Matmul:
    a, b = operands["a"], operands["b"]
    fresh = Operand.dense(program.DTYPE_NAMES[request.result_dtype], (*a.shape[:2], b.shape[2]))
    return Matmul(
        a,
        b,
        operands.get("out", fresh),
        operands.get("bias"),
        operands.get("residual"),
        request.activation,
        has_alpha=bool(request.alpha != 1),
        has_beta=request.beta not in (0, 1),
        tf32=a.dtype == "fp32" and device.has_tf32 and products_use_tf32(),
    )


def _kernel_route(request: Request, problem: Matmul, config: Config, device: Device) -> Route:
    where = request.a.device
    allocate = program.allocator(request.result_shape, request.result_dtype, where)
    launch = program.load(make_plan(problem, config, device), device, where)

    def run(a: Tensor, b: Tensor, bias: Any, residual: Any, out: Any, *scales: float) -> Any:
        if out is None:
            out = allocate()
        launch(a, b, bias, residual, out, *scales)
        return out

    return run


def _vendor_route(request: Request, candidate: Candidate) -> Route:
    if request.op in ("mm", "bmm") and request.out is None and request.out_dtype is None:
        product = getattr(Tensor, request.op)  # the commonest call, at the least host time
        return lambda a, b, *_: product(a, b)
    is_bare = request.activation is None and request.residual is None
    if request.op == "linear" and is_bare and (request.bias is None or request.bias.dim() <= 1):
        linear = torch.nn.functional.linear
        return lambda x, weight, bias, *_: linear(x, weight, bias)
    choose_route = vendor.linear_route if request.op == "linear" else vendor.route
    return choose_route(candidate, request.activation, request.result_dtype)


def _fall_back(request: Request, subject: str) -> Route:
    detours.require_torch(request.op, subject)
    return detours.plain_route(request)
