"""The ops as PyTorch operators: in traces, under autocast, in CUDA graphs, and their gradients."""

import pytest
import torch
from every_op import CALLS, FP32, floats, images, table, with_gradients
from helpers import ACTIVATIONS, WHERE, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import tilewright
from tilewright import ops
from tilewright.ops import grouped

pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("ours", "new_compiler")]


@pytest.fixture
def name(request):
    getattr(ops, request.param)
    return request.param


@pytest.mark.parametrize("name", CALLS, indirect=True)
def test_opcheck(name):
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_schema"] * (name != "scaled_mm")  # which cannot compare fp8 on a CPU
    torch.library.opcheck(getattr(torch.ops.tilewright, name), *CALLS[name](5), test_utils=checks)


@pytest.mark.parametrize("name", CALLS, indirect=True)
def test_one_graph_serves_every_size_and_matches_eager(name):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(ops, name), backend=counter, fullgraph=True, dynamic=True)
    for size, stance in ((5, "default"), (11, "fail_on_recompile")):
        call = CALLS[name](size)
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled, *call)
        torch.testing.assert_close(found, with_gradients(getattr(ops, name), *call))
    assert f"tilewright.{name}" in counter.graphs[-1].code


def test_an_exported_program_holds_the_operator():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return ops.linear(x, self.weight, self.bias, activation="relu")

    layer, x = Layer(16, 8, device=WHERE), floats(5, 16)
    program = torch.export.export(layer, (x,))
    assert "tilewright.linear" in program.graph_module.code
    torch.testing.assert_close(
        program.module()(x), functional.linear(x, *layer.parameters()).relu()
    )


def test_out_is_written_in_a_graph():
    def step(a, b, out, d, weights, groups):
        grouped.m_grouped_bf16_gemm_nn_contiguous_tl(out.new_ones(128, 16), weights, d, groups)
        return ops.mm(a, b, out=out)

    a, b, out, d, weights = randn(5, 16), randn(16, 8), randn(5, 8), randn(128, 8), randn(2, 16, 8)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert compiled(a, b, out, d, weights, table(*[1] * 128)).data_ptr() == out.data_ptr()
    torch.testing.assert_close(out, (a.double() @ b.double()).half())
    torch.testing.assert_close(d, weights[1].double().sum(0).half().expand(128, 8))


def test_what_no_operator_stands_for_still_runs(monkeypatch):
    class Tagged(torch.Tensor):
        pass

    monkeypatch.delenv("TILEWRIGHT_BACKENDS")
    a, b, compiled = (
        randn(5, 16, dtype=FP32),
        randn(16, 8, dtype=FP32),
        torch.compile(ops.mm, backend="eager"),
    )
    torch.testing.assert_close(compiled(a.as_subclass(Tagged), b).as_subclass(torch.Tensor), a @ b)
    torch.testing.assert_close(compiled(a, b, out=a.new_empty(0)), a @ b)


@pytest.mark.parametrize("name", ["linear", "conv2d"], indirect=True)
def test_a_type_without_kernels_has_pytorchs_gradients_in_a_graph(name, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_BACKENDS")
    shape = (3, 4) if name == "linear" else (2, 2, 3, 3)
    args = [torch.randn(shape, dtype=torch.cdouble, device=WHERE, requires_grad=True) for _ in "xw"]
    compiled = torch.compile(getattr(ops, name), backend="aot_eager", fullgraph=True)
    expected = with_gradients(getattr(functional, name), args, {})
    torch.testing.assert_close(with_gradients(compiled, args, {}), expected)


def test_a_wrong_argument_is_named_in_a_trace():
    with pytest.raises(RuntimeError, match=r"`b` of shape .* cannot multiply"):
        torch.compile(ops.mm, backend="eager", fullgraph=True)(randn(5, 16), randn(8, 8))


@pytest.mark.parametrize(
    ("shape", "filters", "knobs"),
    [
        ((2, 8, 6, 5), (4, 8, 3, 2), {"padding": (1, 0), "dilation": (1, 2)}),
        ((2, 8, 6, 5), (4, 8, 1, 1), {}),
        ((2, 8, 6, 5), (4, 8, 1, 1), {"padding": 1}),
        ((2, 8, 7, 6), (4, 8, 3, 3), {"stride": 2}),
        ((2, 8, 6, 5), (8, 1, 3, 3), {"groups": 8, "padding": "same"}),
        ((2, 4, 6, 5), (8, 1, 3, 3), {"groups": 4}),
        ((8, 6, 5), (4, 8, 2, 2), {"padding": "same"}),
        ((8, 6, 5), (4, 8, 3, 3), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolutions_gradients(shape, filters, knobs):
    tensors = (images if len(shape) == 4 else floats)(*shape), images(*filters), floats(filters[0])

    def exact(*tensors):
        return ACTIVATIONS["silu"](
            functional.conv2d(*(t.double() for t in tensors), **knobs)
        ).float()

    found = with_gradients(ops.conv2d, tensors, knobs | {"activation": "silu"})
    torch.testing.assert_close(found, with_gradients(exact, tensors, {}), rtol=1e-4, atol=1e-4)


def test_backward_is_tuned_under_the_forwards_settings(tmp_path):
    with tilewright.settings(mode="tune", effort="quick", store=tmp_path / "training"):
        result = ops.conv2d(images(2, 8, 3, 3), images(16, 8, 1, 1))
    result.sum().backward()
    assert len(list((tmp_path / "training").glob("*.json"))) == 3


def test_a_frozen_store_may_hold_a_weights_gradient_either_way_round():
    (x, weight), grad = (floats(5, 16).detach(), floats(8, 16)), floats(5, 8).detach()
    with tilewright.settings(mode="tune", effort="quick"):
        expected = ops.mm(x.T, grad).T
        ops.mm(x, weight.detach().T)
    with tilewright.settings(mode="frozen", effort="quick"):
        ops.linear(x, weight).backward(grad)
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"pack_int4"}), indirect=True)
@torch.no_grad()
def test_cuda_graphs(name):
    compiled = torch.compile(getattr(ops, name), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warms up, captures, and then replays
        args, kwargs = CALLS[name](5)
        torch.testing.assert_close(compiled(*args, **kwargs), getattr(ops, name)(*args, **kwargs))
