"""Every op under each piece of PyTorch's machinery. An op that is added to `OPS` gets them all."""

from contextlib import nullcontext

import pytest
import torch
from every_op import FP32, OPS, floats, images, with_gradients
from helpers import WHERE, operands, randn, run_python
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import tilewright
from tilewright import ArgumentError, ops
from tilewright._core.store import catalogue

BF16 = torch.bfloat16
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler")]
differentiable = pytest.mark.parametrize(
    "op", [name for name, op in OPS.items() if op.is_differentiable], indirect=True
)
every = pytest.mark.parametrize("op", OPS, indirect=True)


@pytest.fixture
def op(request, monkeypatch):
    """Its first call is a search, and a kernel of ours wins."""
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "triton")
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    return OPS[request.param]


@pytest.fixture
def unsearched(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")


def assert_alike(found, expected, tolerance=None):
    """In type and shape, and in value as far as that type's rounding allows."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = tolerance or {FP32: 1e-3, torch.half: 5e-3, BF16: 3e-2}.get(ours.dtype, 0)
        assert (ours.double() - theirs.double()).norm() <= allowed * theirs.double().norm()


def is_leaf(value):
    return isinstance(value, Tensor) and value.requires_grad


def detached(call):
    return tree_map_only(Tensor, Tensor.detach, call)


def over_tensors(function, call):
    """The call as a function of its tensors alone, and those tensors."""

    def run(*tensors):
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), call)
        return function(*args, **kwargs)

    return run, [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]


def test_no_op_is_left_out():
    choose_nothing = {"best_conv_layout"} | {n for n in ops.grouped.__all__ if "alignment" in n}
    assert OPS.keys() == {*ops.__all__, *ops.grouped.__all__} - choose_nothing


@every
def test_autocast(op, unsearched):
    call = op.arguments()
    compiled = torch.compile(op.ours, backend="aot_eager", fullgraph=True)
    with torch.autocast(WHERE.type, BF16):
        expected = with_gradients(op.pytorchs, *call)
        for way in (op.ours, compiled):
            assert_alike(with_gradients(way, *call), expected, 3e-2)


@pytest.mark.parametrize("op", ["mm", "addmm", "linear", "conv2d", "grouped_mm"], indirect=True)
def test_an_operator_that_is_called_by_name_is_autocast(op, unsearched, request):
    (args, kwargs), name = op.arguments(), request.node.callspec.id
    getattr(ops, name)
    with torch.autocast(WHERE.type, BF16):
        found = getattr(torch.ops.tilewright, name)(*args, **kwargs)
        assert_alike(found, op.pytorchs(*args, **kwargs), 3e-2)


@every
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_keeps_the_types_that_it_was_traced_with(op, mode, unsearched):
    run, tensors = over_tensors(op.ours, detached(op.arguments()))
    with mode():
        graph, expected = make_fx(run, tracing_mode="fake")(*tensors), run(*tensors)
        with torch.autocast(WHERE.type, BF16):
            torch.testing.assert_close(graph(*tensors), expected, rtol=0, atol=0)


@differentiable
def test_forward_mode(op):
    call = op.arguments()
    if not any(map(is_leaf, tree_leaves(call))):  # the fp8 product has only its scales
        call = tree_map_only(Tensor, lambda t: t.requires_grad_(t.dtype is FP32), call)
    with forward_ad.dual_level(), tilewright.settings(mode="predict"):
        op.ours(*call[0], **call[1])  # a call with no tangent is remembered first
        args, kwargs = tree_map(
            lambda v: forward_ad.make_dual(v, torch.randn_like(v)) if is_leaf(v) else v, call
        )
        for grad_mode in (torch.enable_grad, torch.no_grad):
            with grad_mode():
                results = [way(*args, **kwargs) for way in (op.ours, op.pytorchs)]
            assert_alike(*(tuple(forward_ad.unpack_dual(result)) for result in results))


@differentiable
def test_the_transforms_of_torch_func(op):
    call = detached(op.arguments())

    def transformed(function):
        run, tensors = over_tensors(function, call)
        place = [t.dtype in (FP32, torch.half) for t in tensors].index(True)

        def of_one(x):
            return run(*tensors[:place], x, *tensors[place + 1 :])

        x = tensors[place]
        return (
            torch.func.vmap(of_one)(torch.stack([x, -x])),
            torch.func.grad(lambda x: of_one(x).float().square().mean())(x),
            torch.func.jvp(of_one, (x,), (x.clone(),)),
        )

    with tilewright.settings(mode="predict"):
        op.ours(*call[0], **call[1])  # which is remembered, and must not serve a transform
        assert_alike(transformed(op.ours), transformed(op.pytorchs))


@every
def test_flops_are_counted_alike_in_every_call(op):
    args, kwargs = detached(op.arguments())
    for counts in (True, True, False, True):
        with FlopCounterMode(display=False) if counts else nullcontext() as counter:
            result = op.ours(*args, **kwargs)
        assert not counts or counter.get_total_flops() == op.flops
        assert_alike(result, op.pytorchs(*args, **kwargs))


class DispatchLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


@every
@pytest.mark.parametrize("mode", [DispatchLog, FunctionLog])
def test_a_mode_sees_one_operator_and_nothing_of_the_search(op, mode):
    (args, kwargs), logs = detached(op.arguments()), [mode(), mode()]
    random_state = torch.get_rng_state()
    for log in logs:
        with log:
            op.ours(*args, **kwargs)
    assert logs[0].seen == logs[1].seen and torch.equal(torch.get_rng_state(), random_state)
    assert sum(name.startswith("tilewright.") for name in logs[0].seen) == 1


@differentiable
@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
def test_selective_checkpointing(op, policy, unsearched):
    def contexts():
        choice = getattr(checkpoint.CheckpointPolicy, policy)
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: choice)

    def checkpointed(*args, **kwargs):
        return checkpoint.checkpoint(
            lambda: op.ours(*args, **kwargs).asinh(), use_reentrant=False, context_fn=contexts
        )

    call = op.arguments()
    expected = with_gradients(lambda *args, **kwargs: op.pytorchs(*args, **kwargs).asinh(), *call)
    assert_alike(with_gradients(checkpointed, *call), expected, 3e-2)


TRACERS = {
    "make_fx": lambda run, tensors: make_fx(run)(*tensors),
    "pre_dispatch": lambda run, tensors: make_fx(run, pre_dispatch=True)(*tensors),
    "jit": lambda run, tensors: torch.jit.trace(run, tuple(tensors), check_trace=False),
}


@every
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
def test_a_trace_of_the_first_call_computes_the_product(op, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    for _ in ("cold", "warm"):
        graph = TRACERS[tracer](*over_tensors(op.ours, detached(op.arguments())))
        run, others = over_tensors(op.pytorchs, args := detached(op.arguments()))
        assert_alike(graph(*others), run(*others))
        assert graph.code.count("tilewright.") == 1 and "normal" not in graph.code
        op.ours(*args[0], **args[1])


class Wrapped(Tensor):
    """Holds its data in another tensor, and refuses to be changed, as a partial sum does."""

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapper = Tensor._make_wrapper_subclass(cls, inner.shape, **layout)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert not any(name in str(function) for name in ("gelu_.", "relu_.", "add_."))
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(Tensor, cls, function(*args, **kwargs))


@every
def test_a_subclass_gets_pytorchs_operations(op, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_BACKENDS")
    (first, *others), kwargs = detached(op.arguments())
    result = op.ours(Wrapped(first), *others, **kwargs)
    assert_alike(result.inner, op.pytorchs(first, *others, **kwargs))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@every
def test_deterministic_mode_gives_the_same_bits_whatever_was_timed(op, tmp_path, deterministic):
    def run(folder):
        with tilewright.settings(store=tmp_path / folder):
            return op.ours(*args, **kwargs)

    args, kwargs = detached(op.arguments())
    first = run("first")
    assert not (tmp_path / "first").exists()
    torch.use_deterministic_algorithms(False)
    run("tuned")
    torch.use_deterministic_algorithms(True)
    assert torch.equal(run("second"), first) and torch.equal(run("tuned"), first)
    assert_alike(first, op.pytorchs(*args, **kwargs))


def test_deterministic_mode_takes_a_timed_winner_only_if_frozen(store):
    a, b = operands(16, 32, 64)
    assert tilewright.explain(ops.mm, a, b).source == "measured"
    torch.use_deterministic_algorithms(True)
    try:
        assert tilewright.explain(ops.mm, a, b).source == "predicted"
        with tilewright.settings(mode="frozen"):
            assert tilewright.explain(ops.mm, a, b).source == "stored"
    finally:
        torch.use_deterministic_algorithms(False)


def test_cudnns_own_switch_keeps_a_convolution_from_being_timed(store):
    x, weight = detached((images(1, 8, 4, 4), images(8, 8, 1, 1)))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        ops.conv2d(x, weight)
        assert not store.exists()
    with tilewright.settings(effort="quick"):
        ops.conv2d(x, weight)
    assert len(list(catalogue.entries(store))) == 1


@pytest.mark.parametrize("dtype", [FP32, torch.half, BF16])
def test_autocast_leaves_a_residual_its_type(ours, dtype):
    x, weight = torch.zeros(4, 16, device=WHERE), floats(8, 16).detach()
    residual = torch.full((4, 8), 1000.25, device=WHERE).to(dtype)
    with torch.autocast(WHERE.type, BF16):
        found, expected = ops.linear(x, weight, residual=residual), functional.linear(x, weight)
        with pytest.raises(ArgumentError, match="`residual`"):
            ops.linear(x, weight, residual=residual.expand(2, 4, 8))
    torch.testing.assert_close(found, expected + residual, rtol=0, atol=0)


def test_autocast_leaves_a_product_with_an_out_dtype_alone(ours):
    a, b = operands(8, 8, 32)
    with torch.autocast(WHERE.type, BF16):
        found = ops.mm(a, b, out_dtype=FP32)
    torch.testing.assert_close(found, (a.double() @ b.double()).float())


def test_a_tangent_reaches_the_gradient(ours):
    """Forward over reverse, as for a product with the Hessian."""
    x, weight, direction = floats(5, 16), floats(8, 16), randn(8, 16, dtype=FP32)

    def hessian_product(linear):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(weight, direction)
            (gradient,) = torch.autograd.grad(linear(x, dual).square().sum(), dual)
            return forward_ad.unpack_dual(gradient).tangent

    assert_alike(hessian_product(ops.linear), hessian_product(functional.linear))


def test_a_training_steps_flops_are_pytorchs(ours):
    totals = []
    for linear in (ops.linear, functional.linear):
        with FlopCounterMode(display=False) as counter:
            linear(floats(19, 32), floats(24, 32)).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals == [3 * 29_184] * 2


def test_a_default_device_does_not_reach_the_search(store):
    a, b = operands(16, 16, 32)
    with tilewright.settings(backends="triton", effort="quick"), torch.device("meta"):
        found = ops.mm(a, b)
    assert_alike(found, a @ b)


def test_a_mode_sees_what_is_written_to_out(ours):
    a, b = operands(8, 8, 32)
    graph = make_fx(lambda a, b: ops.mm(a, b, out=a.new_empty(0)))(a, b)
    assert_alike(graph(-a, b), -a @ b)


FIRST_USE = f"""
import torch
from torch.utils.flop_counter import FlopCounterMode
from tilewright import ops
x, weight = (torch.randn(rows, 32, device="{WHERE}") for rows in (19, 24))
for _ in range(2):
    with FlopCounterMode(display=False) as counter:
        ops.linear(x, weight)
    print(counter.get_total_flops())
"""


def test_a_counter_that_is_made_before_the_op_is_loaded():
    done = run_python("-c", FIRST_USE, TILEWRIGHT_BACKENDS="triton", TILEWRIGHT_EFFORT="quick")
    assert done.stdout.split() == ["29184"] * 2, done.stderr


SHARDED = """
import os, sys, torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional
from tilewright import ops
rank = int(os.fork() == 0)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=rank)
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2,))
whole = [torch.randn(s) for s in ((6, 8), (4, 8), (4,), (6, 4))]
places = (Shard(1), Shard(1), Replicate(), Replicate())
x, weight, bias, residual = (distribute_tensor(t, mesh, [p]) for t, p in zip(whole, places))
for name in ("gelu", "relu", "silu"):
    found = ops.linear(x, weight, bias, activation=name, residual=residual).full_tensor()
    expected = getattr(functional, name)(functional.linear(*whole[:3])) + whole[3]
    torch.testing.assert_close(found, expected)
found = ops.linear(x, weight, activation="gelu").full_tensor()
torch.testing.assert_close(found, functional.gelu(functional.linear(*whole[:2])))
torch.distributed.destroy_process_group()
if not rank:
    print("right", os.wait()[1])
"""


def test_dtensors_that_are_sharded_along_k(tmp_path):
    done = run_python("-c", SHARDED, str(tmp_path / "rendezvous"), CUDA_VISIBLE_DEVICES="")
    assert done.stdout.endswith("right 0\n"), done.stderr
