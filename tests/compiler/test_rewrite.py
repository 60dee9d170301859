"""What the backend makes of a graph. The graph is run as it is, so that no C++ is compiled."""

import math

import pytest
import torch
from backend_passes import compiled
from helpers import WHERE, dense_problem, randn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as f

import tilewright
from tilewright import ops
from tilewright._compiler import group_norm
from tilewright._compiler.problems import outlook_of, pays
from tilewright._compiler.rewrite import rewrite
from tilewright._core.device import DEVICES
from tilewright.ops._matmul.task import MatmulTask

FP32, FP8 = torch.float32, torch.float8_e4m3fn
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("ours", "new_compiler")]


def rewritten(function, *args, expected=None, atol=2e-2):
    """Our calls, each with what was folded into it. The graph must still give eager's result."""
    for name in dir(ops):  # the backend defines the operators before it rewrites
        getattr(ops, name)
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*args)
    view_to_reshape(module)
    rewrite(module.graph)
    module.graph.lint()
    module.recompile()
    expected = function(*args) if expected is None else expected
    torch.testing.assert_close(module(*args), expected, rtol=1e-2, atol=atol, check_stride=True)
    calls = []
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "") == "tilewright":
            names = [parameter.name for parameter in node.target._schema.arguments]
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            folded = ["scale_a", "scale_b", "scale", "bias", "residual"]
            words = [node.target._opname, *filter(given.get, folded), given.get("activation")]
            calls.append("+".join(filter(None, words)))
    return calls


def layer():
    return randn(2, 5, 16), randn(24, 16, scale=0.25), randn(24), randn(2, 5, 24)


def spelled_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    ("after", "folded"),
    [
        (lambda y, r: y, ""),
        (lambda y, r: f.relu(y), "+relu"),
        (lambda y, r: f.gelu(y), "+gelu"),
        (lambda y, r: f.gelu(y, approximate="tanh"), "+gelu_tanh"),
        (lambda y, r: spelled_out_gelu(y), "+gelu_tanh"),
        (lambda y, r: y * y.sigmoid(), "+silu"),
        (lambda y, r: r + y, "+residual"),
        (lambda y, r: f.silu(y) + r, "+residual+silu"),
        (lambda y, r: f.relu(y + r), "+residual"),
        # Each of these is nearly one of those above.
        (lambda y, r: y * (1.702 * y).sigmoid(), ""),
        (lambda y, r: f.relu6(y), ""),
        (lambda y, r: r - y, ""),
        (lambda y, r: torch.add(y, r, alpha=2), ""),
        (lambda y, r: y + r.float(), ""),
        (lambda y, r: y + y, ""),
        (lambda y, r: (y, f.gelu(y)), ""),
        (lambda y, r: y.reshape(2, 10, 12) + r[0, 0, :12], ""),
        # Inductor has a kernel to run here in any case.
        (lambda y, r: f.silu(y) * r, ""),
        (lambda y, r: y + r.sin(), ""),
        (lambda y, r: f.layer_norm(y + r, [24]), ""),
        (lambda y, r: (total := y + r, f.rms_norm(total, [24], eps=1e-6)), ""),
    ],
)
def test_what_is_folded_into_a_linear_layer(after, folded):
    calls = rewritten(lambda x, w, bias, r: after(f.linear(x, w, bias), r), *layer())
    assert calls == [f"linear+bias{folded}"]


def test_other_dense_products():
    def products(x, w, _, r):
        a, c = x[0], r[0]
        return a @ w.T + c[:, :16] @ w.T, x.mT @ r, torch.addmm(c, a, w.T, beta=2, alpha=0.5)

    assert sorted(rewritten(products, *layer())) == ["addmm", "bmm", "linear+residual", "mm"]


def test_other_types_and_empty_tensors_are_left_alone():
    x, w, *_ = layer()
    assert rewritten(lambda x, w: (x.double() @ w.double().T, x[0, :0] @ w.T), x, w) == []


def test_an_outer_product_is_left_to_be_fused():
    assert rewritten(lambda a, b: (a @ b).cos(), randn(2, 5, 1), randn(2, 1, 7)) == []


def test_a_vector_by_experts_that_are_picked_by_index_is_left_to_be_fused():
    experts, picks = randn(4, 24, 16, scale=0.25), torch.tensor([3, 0, 3], device=WHERE)
    assert rewritten(lambda w, i, x: torch.bmm(w[i], x), experts, picks, randn(3, 16, 1)) == []
    assert rewritten(lambda w, i, x: torch.bmm(x, w[i].mT), experts, picks, randn(3, 1, 16)) == []
    assert rewritten(lambda w, i, x: torch.bmm(w[i], x), experts, picks, randn(3, 16, 2)) == ["bmm"]


def test_without_triton_among_the_backends_nothing_changes(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    assert rewritten(f.linear, *layer()[:3]) == []


def test_quantised_products():
    a, b = (torch.randint(-8, 8, (n, 32), dtype=torch.int8, device=WHERE) for n in (24, 16))
    rows, columns, bias = (
        randn(*shape, dtype=FP32, scale=0.1) for shape in ((24, 1), (16,), (16,))
    )

    def int8(a, b, rows, columns, bias):
        return (torch._int_mm(a, b.T) * rows * columns + bias).bfloat16()

    assert rewritten(int8, a, b, rows, columns, bias) == ["int8_mm+scale_a+scale_b+bias"]
    assert rewritten(lambda a, b: torch._int_mm(a, b.T), a, b, atol=0) == ["int8_mm"]
    late_scale = rewritten(lambda a, b, c, d: (torch._int_mm(a, b.T) + d) * c, a, b, columns, bias)
    assert late_scale == ["int8_mm+bias"]
    x, scale = randn(5, 32), columns.half()
    for widening in (
        lambda x, b, scale: f.linear(x, b.to(x.dtype)) * scale,
        lambda x, b, scale: f.linear(x, b.to(x.dtype) * scale[:, None]),
    ):
        assert rewritten(widening, x, b, scale) == ["mixed_mm+scale"]


def test_fp8_and_grouped_products():
    a, b, scale = (
        randn(16, 32, dtype=FP8),
        randn(16, 32, dtype=FP8),
        torch.tensor(0.5, device=WHERE),
    )

    def fp8(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    exact = (a.double() @ b.double().T / 4).bfloat16()
    assert rewritten(fp8, a, b, scale, expected=exact) == ["scaled_mm+scale_a+scale_b"]
    x, w = randn(12, 16, dtype=torch.bfloat16), randn(2, 8, 16, dtype=torch.bfloat16).mT
    offs = torch.tensor([5, 12], dtype=torch.int32, device=WHERE)
    exact = torch.cat([x[:5].double() @ w[0].double(), x[5:].double() @ w[1].double()]).bfloat16()
    assert rewritten(torch._grouped_mm, x, w, offs, expected=exact) == ["grouped_mm"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_residual_block_becomes_its_convolutions(layout):
    def normed(x, weight, statistics):
        mean, variance, gain, shift = statistics
        y = f.conv2d(x, weight, shift, padding=weight.shape[2] // 2)
        return f.batch_norm(y, mean, variance, gain, shift)

    def block(x, w1, w2, w3, statistics):
        y = normed(f.relu(normed(x, w1, statistics)), w2, statistics)
        return f.relu(y + normed(x, w3, statistics))

    weights = [randn(8, 8, taps, taps, scale=0.3 / taps) for taps in (3, 1, 1)]
    x, *weights = (t.to(memory_format=layout) for t in (randn(2, 8, 6, 6), *weights))
    assert rewritten(block, x, *weights, list(randn(4, 8, scale=0.3).abs() + 0.5)) == [
        "conv2d+bias+relu",
        "conv2d+bias",
        "conv2d+bias+residual+add_relu",
    ]


def test_convolutions_without_a_kernel_of_ours_are_left_alone():
    def others(x, w):
        return f.conv_transpose2d(x, w, stride=17)

    assert rewritten(others, randn(2, 8, 6, 6), randn(8, 8, 3, 3)) == []


@pytest.mark.parametrize("kind", ["TensorWise", "RowWise", "BlockWise1x128"])
def test_the_functional_form_of_the_fp8_product(kind):
    a, b = randn(128, 256, dtype=FP8), randn(256, 256, dtype=FP8).T
    recipes, scale_a = [getattr(f.ScalingType, kind)] * 2, torch.rand(2, 128, device=WHERE).T / 16
    scale_b = torch.rand(2, 4, device=WHERE).T  # two blocks of K, and two rows of padding
    if kind == "BlockWise1x128":
        recipes[1] = f.ScalingType.BlockWise128x128
        left = a.double() * scale_a.repeat_interleave(128, 1)
        right = b.double() * scale_b[:2].repeat_interleave(128, 0).repeat_interleave(128, 1)
    else:
        shapes = ((), ()) if kind == "TensorWise" else ((128, 1), (1, 256))
        scale_a, scale_b = (torch.rand(shape, device=WHERE) / 4 for shape in shapes)
        left, right = a.double() * scale_a, b.double() * scale_b

    def fp8(a, b, scale_a, scale_b):
        return f.scaled_mm(a, b, scale_a, recipes[0], scale_b, recipes[1])

    if kind == "BlockWise1x128" and WHERE.type == "cpu":
        pytest.skip("PyTorch traces block scales only for a GPU")
    calls = rewritten(fp8, a, b, scale_a, scale_b, expected=(left @ right).bfloat16())
    assert calls == ["scaled_mm+scale_a+scale_b"]


def in_columns(cuts, has_bias=(True, True), second=lambda x: x, scale_cuts=None):
    """Two calls of `mixed_mm`, on these columns of 48."""
    b, zero = (torch.randint(-8, 8, (n, 48), dtype=torch.int8, device=WHERE) for n in (256, 2))

    def function(x, b, scale, zero, bias):
        results = []
        for given, cut, of_scale, is_biased in zip(
            (x, second(x)), cuts, scale_cuts or cuts, has_bias, strict=True
        ):
            cut, of_scale = slice(*cut), slice(*of_scale)
            options = {"zero": zero[:, cut], "bias": bias[cut] * 2 if is_biased else None}
            rows = given.reshape(-1, 256)
            results.append(ops.mixed_mm(rows, b[:, cut], scale[:, of_scale], **options))
        return results

    return rewritten(function, randn(2, 3, 256), b, randn(2, 48, scale=0.02), zero, randn(48))


@pytest.mark.parametrize(
    ("cuts", "options", "launches"),
    [
        ([(0, 16), (16, 48)], {}, 1),
        ([(16, None), (None, 16)], {"has_bias": (False, False)}, 1),
        ([(0, 16), (32, 48)], {}, 2),
        ([(0, 32), (16, 48)], {}, 2),
        ([(0, 16), (16, 32)], {}, 2),
        ([(0, 16), (16, 48)], {"has_bias": (True, False)}, 2),
        ([(0, 16), (16, 48)], {"second": lambda x: x.transpose(0, 1)}, 2),
        ([(0, 24), (24, 48)], {"scale_cuts": [(24, 48), (0, 24)]}, 2),
    ],
)
def test_quantised_weights_that_adjoin_are_multiplied_at_once(cuts, options, launches):
    assert len(in_columns(cuts, **options)) == launches


def test_a_store_that_was_tuned_for_them_apart_keeps_them_apart():
    cuts = [(0, 16), (16, 48)]
    with tilewright.settings(mode="serve"):
        assert len(in_columns(cuts)) == 2


@pytest.mark.parametrize(
    ("mode", "races"), [("tune", True), ("background", True), ("predict", False)]
)
def test_a_form_that_is_predicted_to_lose_still_races(mode, races):
    task = MatmulTask(dense_problem(4096, 4096, 4096, "fp16", activation="relu"), DEVICES["t4"])
    assert task.rank(("triton", "torch"), "default")[0].candidate.backend == "torch"
    with tilewright.settings(mode=mode, backends="triton,torch"):
        assert pays(task, outlook_of(task, "")) is races


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_group_norm_on_channels_last_is_reduced_by_channel(
    layout, dynamic, monkeypatch, new_compiler
):
    """The channels' means lie far apart and far from zero, where a careless variance shows."""
    monkeypatch.setattr(group_norm, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(group_norm, "MIN_PIXELS", 1)

    def normed(x):
        return f.group_norm((2 * x).contiguous(), 3)

    x = randn(2, 12, 5, 7, dtype=torch.float32) + 3 * randn(12, 1, 1, dtype=torch.float32) + 100
    x = x.to(memory_format=layout).requires_grad_()
    function, graphs = compiled(normed, dynamic=dynamic)
    found, expected, slopes = function(x), normed(x.double()), torch.randn_like(x)
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(result, x, slopes)[0] for result in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert ("[3], correction = 0" in graphs[0]) == (layout is torch.channels_last)
