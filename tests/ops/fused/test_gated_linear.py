"""`gated_linear` as its users call it."""

import pytest
import torch
from helpers import ACTIVATIONS, DTYPES, WHERE, assert_right, randn
from torch.nn import functional as f

import tilewright
from tilewright import ArgumentError, ops

pytestmark = pytest.mark.private_api

FP32 = torch.float32


def layer(*rows, n=24, k=40, dtype=torch.float16):
    """The weights are the halves of one tensor."""
    weights = randn(2 * n, k, dtype=dtype, scale=max(k, 1) ** -0.5).chunk(2)
    return randn(*rows, k, dtype=dtype), *weights, *randn(2, n, dtype=dtype)


def plain(x, gate_weight, up_weight, gate_bias=None, up_bias=None, activation="silu"):
    gate = ACTIVATIONS[activation](f.linear(x, gate_weight, gate_bias))
    return gate * f.linear(x, up_weight, up_bias)


def exact(*tensors, **options):
    return plain(*(t if t is None else t.double() for t in tensors), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_results_are_rounded_once(ours, dtype, activation):
    given = layer(2, 5, dtype=dtype)
    result = ops.gated_linear(*given, activation=activation)
    assert_right(result, exact(*given, activation=activation))


@pytest.mark.parametrize("backends", ["triton,torch", "torch"])
def test_a_search(store, backends):
    x, gate, up, _, bias = layer(3)
    with tilewright.settings(backends=backends):
        result = ops.gated_linear(x, gate, up, None, bias)
    assert_right(result, exact(x, gate, up, None, bias), roundings=4)
    assert len(list(store.glob("*.json"))) == ("triton" in backends)


def test_inputs_and_weights_of_any_layout(ours):
    x, gate, up, *_ = layer(4, 6)
    interleaved = torch.stack([gate, up], 1).flatten(0, 1)
    for given in (
        (x.transpose(0, 1), gate, up),
        (x[0, 0], gate.T.contiguous().T, up),
        (x[..., 1:], gate[:, 1:], up[:, :-1]),
        (x, interleaved[::2], interleaved[1::2]),
        (x[:1, :1].expand_as(x), gate, gate),
    ):
        assert_right(ops.gated_linear(*given), exact(*given))


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty_sizes(ours, sizes):
    m, n, k = sizes
    x, weight, bias = randn(m, k), randn(n, k), randn(n)
    given = (x, weight, weight, bias, bias)
    assert_right(ops.gated_linear(*given), exact(*given), roundings=3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients(ours, activation):
    given = [t.clone().requires_grad_() for t in layer(2, 5, dtype=FP32)]
    seed = randn(2, 5, 24, dtype=FP32)
    found, expected = (
        torch.autograd.grad(function(*given, activation=activation), given, seed)
        for function in (ops.gated_linear, exact)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_gradients_of_gradients(ours):
    given = [t.clone().requires_grad_() for t in layer(5, dtype=FP32)]

    def second(function):
        (first,) = torch.autograd.grad(function(*given).square().sum(), given[0], create_graph=True)
        return torch.autograd.grad(first.square().mean(), given)

    torch.testing.assert_close(second(ops.gated_linear), second(exact), rtol=1e-3, atol=1e-3)


def test_it_saves_less_than_eager_does(ours):
    given = [t.clone().requires_grad_() for t in layer(64)[:3]]

    def saved_bytes(function):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            function(*given)
        return sum(sizes.values())

    eager = saved_bytes(lambda x, gate, up: f.silu(f.linear(x, gate)) * f.linear(x, up))
    assert saved_bytes(ops.gated_linear) == eager - 64 * 24 * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"up_weight": (8, 40)}, r"`up_bias` must have shape \[8\]|`up_weight` must have shape"),
        ({"gate_weight": (24, 8)}, r"`gate_weight` of shape \[24, 8\] cannot multiply `x`"),
        ({"gate_weight": (24,)}, "`gate_weight` must have 2 dimensions"),
        ({"gate_bias": (1, 24)}, r"`gate_bias` must have shape \[24\]"),
        ({"x": ()}, "`x` must have at least 1 dimension"),
        ({"up_weight": None}, "`up_weight` must be a tensor"),
        ({"up_bias": torch.zeros(24, device=WHERE)}, "`up_bias` has dtype torch.float32"),
        ({"activation": "swiglu"}, "`activation` must be None or in"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = ("x", "gate_weight", "up_weight", "gate_bias", "up_bias")
    change = {name: randn(*v) if isinstance(v, tuple) else v for name, v in change.items()}
    with pytest.raises(ArgumentError, match=message):
        ops.gated_linear(**dict(zip(names, layer(3), strict=True)) | change)


def test_explain_needs_no_gpu():
    given = layer(2048, n=512, k=512)[:3]
    explanation = tilewright.explain(ops.gated_linear, *given, device="h100")
    assert "gate+silu 2048x512x512" in str(explanation)
