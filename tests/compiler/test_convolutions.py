"""The backend's convolutions of every form, forward and backward, against eager PyTorch."""

import copy
import re

import pytest
import torch
from backend_passes import compiled, generating_triton
from helpers import WHERE, randn
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as f

import tilewright

FP32 = torch.float32
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("ours", "new_compiler")]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


NETWORKS = {
    "speech": lambda: (
        [nn.Conv1d(1, 8, 4, 2), nn.GELU(), Residual(nn.Conv1d(8, 8, 3, padding=1, groups=2))],
        (2, 1, 20),
    ),
    "video": lambda: (
        [nn.Conv3d(3, 8, (1, 3, 3), (1, 2, 2)), nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 4, 2)],
        (2, 3, 3, 7, 5),
    ),
    "up and down": lambda: (
        [
            nn.Conv2d(4, 8, 3, 2, 1),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            Residual(nn.Conv2d(8, 8, 3, padding=1, groups=8)),
            nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1),
            nn.BatchNorm2d(4),
        ],
        (2, 4, 6, 8),
    ),
}


def network(name):
    layers, shape = NETWORKS[name]()
    return nn.Sequential(*layers).to(WHERE), randn(*shape, dtype=FP32).requires_grad_()


def step(model, x):
    result = model(x)
    return result, *torch.autograd.grad(result.sin().sum(), [x, *model.parameters()])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert found[0].stride() == expected[0].stride()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_training_step_leaves_no_convolution_to_pytorch(name):
    model, x = network(name)
    ours, graphs = compiled(copy.deepcopy(model))
    assert_same(step(ours, x), step(model, x))
    count = sum(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules())
    assert "aten.convolution" not in "".join(graphs)
    assert graphs[1].count("_conv_weight_gradient.default(") == count


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_inference_folds_the_batch_norms(name):
    model, x = network(name)
    model.train()(x)
    ours, graphs = compiled(model.eval())
    assert_same([ours(x)], [model(x)])
    assert "aten.convolution" not in graphs[0]
    assert name != "video" or "activation = 'relu'" in graphs[0]


@pytest.mark.oldest_only
def test_with_symbolic_sizes_a_strided_input_gradient_stays_pytorchs():
    """Its output padding would depend on the size."""
    model = nn.Sequential(nn.Conv2d(4, 8, 3, 2), nn.Conv2d(8, 4, 2)).to(WHERE)
    ours, graphs = compiled(model, dynamic=True)
    for side in (7, 10):
        x = randn(3, 4, side, side + 2, dtype=FP32).requires_grad_()
        assert_same(step(ours, x), step(model, x))
    assert len(graphs) == 2 and graphs[1].count("aten.convolution_backward") == 1
    assert "[True, False, " in graphs[1]


@pytest.mark.oldest_only
def test_a_store_with_no_gradients_leaves_them_to_inductor():
    model, x = nn.Conv2d(4, 8, 3, bias=False).to(WHERE), randn(2, 4, 5, 5, dtype=FP32)
    with tilewright.settings(mode="tune", effort="quick"), torch.no_grad():
        compiled(model)[0](x)
    torch.compiler.reset()
    with tilewright.settings(mode="frozen", effort="quick"):
        ours, graphs = compiled(model)
        assert_same(step(ours, x.requires_grad_()), step(model, x))
    assert "tilewright.conv2d" in graphs[0] and "tilewright" not in graphs[1]


def test_what_is_saved_between_convolutions_is_channels_last_and_is_not_copied_again():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv2d(8, 8, 2))
    model, x = model.to(WHERE), randn(2, 8, 7, 9, dtype=FP32).requires_grad_()
    saved = []
    with generating_triton():
        ours = torch.compile(model, backend="tilewright", fullgraph=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            found, (_, backward) = run_and_get_code(step, ours, x)
    assert_same(found, step(model, x))
    between = [t for t in saved if t.shape == (2, 8, 5, 7)]
    assert between and all(t.is_contiguous(memory_format=torch.channels_last) for t in between)
    assert set(re.findall(r"\(2, 8, 5, 7\), (\([\d, ]+\))", backward)) == {"(280, 1, 56, 8)"}
    assert "(2, 2, 4, 35)" not in backward  # the norm's gradient, in the order of its groups
    assert len(re.findall(r"empty_strided\w*\(\(2, 8, 4, 6\)", backward)) == 1  # for three readers


@pytest.mark.parametrize("view", [lambda y: y.as_strided((6, 5), (7, 2)), lambda y: y[:, 1:3].mT])
@pytest.mark.oldest_only
def test_views_of_a_saved_result_keep_their_meaning(view):
    def function(x, weight):
        y = f.conv2d(x, weight)
        return view(y).square().sum() + y.cos().sum(), view(y), y.flatten(2)

    def outcome(function):
        results = function(*inputs)
        return *results, *torch.autograd.grad(sum(r.sin().sum() for r in results), inputs)

    inputs = [
        randn(*s, dtype=FP32, scale=0.2).requires_grad_() for s in ((2, 4, 5, 6), (8, 4, 2, 2))
    ]
    with generating_triton():
        assert_same(outcome(torch.compile(function, backend="tilewright")), outcome(function))
