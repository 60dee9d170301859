"""The public functions, on a GPU if there is one and in the interpreter if not."""

import gc
import math
import time
import weakref

import pytest
import torch
from helpers import ACTIVATIONS, DTYPES, WHERE, assert_right, exact, operands, randn

import tilewright
from tilewright import ops
from tilewright.ops._framework import dispatch

pytestmark = pytest.mark.private_api


@pytest.fixture(params=["triton", "torch"])
def roundings(request):
    """Runs a test on each backend. PyTorch's epilogue rounds after every step."""
    with tilewright.settings(backends=request.param, mode="predict"):
        yield 1 if request.param == "triton" else 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_mm(ours, dtype, layout):
    a, b = operands(72, 40, 136, dtype, layout)
    result = ops.mm(a, b)
    assert result.dtype == dtype and result.is_contiguous()
    assert_right(result, exact(a, b))


def test_bmm_with_a_shared_operand(roundings):
    a, b = operands(24, 40, 48, batch=(3,))
    assert_right(ops.bmm(a, b), exact(a, b), roundings)
    shared = b[:1].expand_as(b)
    assert_right(ops.bmm(a, shared), exact(a, shared), roundings)


@pytest.mark.parametrize("shape", [(), (1,), (40,), (24, 1), (1, 40), (24, 40)])
def test_addmm_broadcasts(roundings, shape):
    (a, b), addend = operands(24, 40, 48), randn(*shape)
    for alpha, beta in ((0.5, -2), (3, 0.25), (1, 1)):
        result = ops.addmm(addend, a, b, alpha=alpha, beta=beta)
        assert_right(result, exact(a, b, addend, alpha=alpha, beta=beta), roundings)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(roundings, activation, dtype):
    x, b = operands(10, 40, 48, dtype, batch=(3,))
    weight, bias, residual = b[0].T, randn(40, dtype=dtype), randn(3, 10, 40, dtype=dtype)
    result = ops.linear(x, weight, bias, activation=activation, residual=residual)
    assert_right(result, exact(x, weight.T, bias, activation, residual), roundings)


def test_linear_takes_any_leading_dimensions(roundings):
    weight, bias = randn(24, 32, scale=0.2), randn(24)
    for x in (randn(32), randn(2, 3, 4, 32), randn(5, 3, 32).transpose(0, 1), randn(0, 3, 32)):
        assert_right(ops.linear(x, weight, bias), exact(x, weight.T, bias), roundings)
    x, by_position = randn(3, 5, 32), randn(5, 24)
    result = ops.linear(x, weight, by_position, residual=by_position)
    assert_right(result, exact(x, weight.T, by_position, None, by_position), roundings)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_round_well_over_all_of_fp16(ours, activation):
    x = torch.arange(-(2**15), 2**15, 8, device=WHERE).to(torch.int16).view(torch.float16)[:, None]
    result = ops.linear(x, torch.ones_like(x[:1]), activation=activation)
    finite = x.isfinite()
    expected = ACTIVATIONS[activation](x[finite].double())
    assert_right(result[finite], expected, atol=1e-6)
    assert result[x.isnan()].isnan().all() and (result[x == math.inf] == math.inf).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("out_dtype", DTYPES)
def test_out_dtype(roundings, dtype, out_dtype):
    a, b = operands(24, 40, 48, dtype)
    out = torch.empty(24, 40, dtype=out_dtype, device=WHERE)
    result = ops.mm(a, b, out_dtype=out_dtype)
    assert result.dtype == out_dtype and ops.mm(a, b, out=out, out_dtype=out_dtype) is out
    assert_right(result, exact(a, b), roundings)
    assert_right(out, exact(a, b), roundings)


def test_out_may_be_empty_or_transposed(roundings):
    a, b = operands(24, 40, 48)
    for out in (randn(0), randn(40, 24).T):
        version = out._version
        assert ops.mm(a, b, out=out) is out and out._version > version
        assert_right(out, exact(a, b), roundings)


def test_out_may_overlap_an_input(roundings):
    for victim in range(3):
        tensors = [randn(80, 80), *operands(80, 80, 80, layout="nn")]
        expected = exact(tensors[1], tensors[2], tensors[0])
        assert_right(ops.addmm(*tensors, out=tensors[victim]), expected, roundings)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (0, 0, 0)])
def test_empty_problems_launch_nothing(ours, store, shape):
    m, n, _ = shape
    (a, b), bias, zeros = operands(*shape), randn(n), torch.zeros(m, n, device=WHERE).half()
    with tilewright.settings(mode="tune"):
        assert torch.equal(ops.mm(a, b), zeros)
        assert torch.equal(ops.addmm(bias, a, b, beta=2), zeros + 2 * bias)
        assert torch.equal(ops.linear(a, b.T, bias, activation="relu"), zeros + bias.relu())
        assert ops.bmm(randn(0, 4, 5), randn(0, 5, 6)).shape == (0, 4, 6)
    assert not store.exists()


def test_a_zero_factor_hides_nan(roundings):
    (a, b), addend = operands(24, 40, 48), randn(24, 40)
    assert_right(ops.addmm(addend * math.nan, a, b, beta=0, alpha=2), 2 * exact(a, b), roundings)
    assert torch.equal(ops.addmm(addend, a * math.nan, b, alpha=0), addend)


def test_a_lazily_negated_view_is_honoured():
    a, b = operands(8, 8, 8, torch.float32)
    negated = torch.complex(a, a).conj().imag
    assert_right(ops.mm(negated, b), -exact(a, b))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients(ours, activation):
    leaves = [
        randn(*s, dtype=torch.float32, scale=0.4) for s in ((2, 9, 32), (24, 32), (24,), (24,))
    ]
    x, weight, bias, residual = (leaf.requires_grad_() for leaf in leaves)
    result = ops.linear(x, weight, bias, activation=activation, residual=residual)
    expected = exact(x, weight.T, bias, activation, residual)
    assert_right(result, expected)
    upstream = torch.randn_like(result)
    ours, theirs = (torch.autograd.grad(y, leaves, upstream.to(y)) for y in (result, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert not ops.linear(x, weight, bias).requires_grad


def test_autocast_decides_the_type(roundings):
    x, b = operands(24, 40, 48, torch.float32)
    assert ops.linear(x, b.T).dtype == torch.float32
    with torch.autocast(WHERE.type, torch.bfloat16):
        results = [ops.linear(x, b.T), ops.linear(x.bfloat16(), b.T)]
    for result in results:
        assert result.dtype == torch.bfloat16
        assert_right(result, exact(x.bfloat16(), b.bfloat16()), roundings)


def test_a_warm_call_is_reused_only_for_the_same_layout(ours, monkeypatch):
    misses, find_route = [], dispatch._find_route
    monkeypatch.setattr(
        dispatch, "_find_route", lambda *a, **k: misses.append(1) or find_route(*a, **k)
    )
    x = randn(32, 32, scale=0.3)
    pairs = [(x, x), (x, x.T), (x.view(16, 64), x.view(64, 16)), (x.bfloat16(), x.bfloat16())]
    for a, b in 2 * pairs:
        assert_right(ops.mm(a, b), exact(a, b))
    assert len(misses) == len(pairs)


def test_tuning_leaves_no_trace():
    a, b = operands(32, 32, 64)
    before = a.clone(), b.clone()
    generator = torch.cuda if WHERE.type == "cuda" else torch
    random_state = generator.get_rng_state()
    assert_right(ops.mm(a, b), exact(a, b))
    assert torch.equal(random_state, generator.get_rng_state())
    assert torch.equal(a, before[0]) and torch.equal(b, before[1]) and a._version == 0
    held = weakref.ref(a)
    del a
    gc.collect()
    assert held() is None


def test_without_the_interpreter_cpu_tensors_go_to_pytorch(monkeypatch, store):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    a, b, bias = torch.randn(5, 7), torch.randn(7, 3), torch.randn(3)
    assert torch.equal(ops.mm(a, b), a @ b)
    assert torch.equal(ops.linear(a, b.T, bias, activation="relu"), torch.addmm(bias, a, b).relu())
    assert ops.mm(a.to("meta"), b.to("meta")).shape == (5, 3)
    assert not store.exists()
    with (
        tilewright.settings(backends="triton"),
        pytest.raises(tilewright.NoKernelError, match="cpu"),
    ):
        ops.mm(a, b)


def test_other_dtypes_fall_back_only_if_allowed():
    a, b = operands(8, 8, 8, torch.float64)
    assert torch.equal(ops.mm(a, b), a @ b)
    with (
        tilewright.settings(backends="triton"),
        pytest.raises(tilewright.NoKernelError, match="64"),
    ):
        ops.mm(a, b)


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda: ops.mm(randn(4, 5), randn(6, 7)), r"`b` of shape \[6, 7\].*`a` of shape \[4, 5\]"),
        (lambda: ops.mm(randn(5), randn(5, 7)), "`a` must have 2 dim"),
        (lambda: ops.mm(randn(4, 5), randn(5, 7).float()), "`b` has dtype torch.float32"),
        (lambda: ops.mm(randn(4, 5), randn(5, 7).to("meta")), "`b` is on meta"),
        (lambda: ops.mm([[1.0]], randn(1, 1)), "`a` must be a tensor, not list"),
        (lambda: ops.mm(randn(4, 5), None), "`b` must be a tensor"),
        (lambda: ops.mm(randn(4, 5), randn(5, 7), out=randn(7, 4)), "`out` has shape"),
        (lambda: ops.mm(randn(4, 5), randn(5, 7), out=randn(4, 7).float()), "`out` has dtype"),
        (lambda: ops.mm(randn(4, 5), randn(5, 7), out=randn(7).expand(4, 7)), "`out` has elements"),
        (
            lambda: ops.mm(randn(4, 4).requires_grad_(), randn(4, 4), out=randn(4, 4)),
            "`out` cannot",
        ),
        (lambda: ops.mm(randn(4, 5), randn(5, 7), out_dtype=torch.int8), "`out_dtype`"),
        (lambda: ops.bmm(randn(2, 4, 5), randn(3, 5, 7)), "`b` of shape"),
        (lambda: ops.addmm(randn(4), randn(4, 5), randn(5, 7)), "`input` of shape"),
        (lambda: ops.addmm(None, randn(4, 5), randn(5, 7)), "`input` must be a tensor"),
        (lambda: ops.addmm(randn(7), randn(4, 5), randn(5, 7), alpha="2"), "`alpha`"),
        (lambda: ops.linear(randn(4, 5), randn(5, 7)), "`weight` of shape"),
        (lambda: ops.linear(randn(), randn(5, 7)), "`x` must have"),
        (lambda: ops.linear(randn(4, 5), randn(7, 5), randn(5)), "`bias` of shape"),
        (lambda: ops.linear(randn(4, 5), randn(7, 5), residual=randn(2, 4, 7)), "`residual` of"),
        (lambda: ops.linear(randn(4, 5), randn(7, 5), activation="tanh"), "`activation`"),
    ],
)
def test_errors_name_the_argument(call, culprit):
    with pytest.raises(tilewright.ArgumentError, match=culprit):
        call()


def test_frozen_runs_what_is_stored_and_names_what_differs():
    a, b = operands(32, 48, 16)
    ops.mm(a, b)
    with tilewright.settings(mode="frozen"):
        assert_right(ops.mm(a, b), exact(a, b))
        with pytest.raises(
            tilewright.NotTunedError, match=r"problem.a.shape\[1\] \(32 there, 31 here\)"
        ):
            ops.mm(a[:31], b)
        with (
            tilewright.settings(effort="exhaustive"),
            pytest.raises(tilewright.NotTunedError, match="in effort"),
        ):
            ops.mm(a, b)


@pytest.mark.parametrize("backends", ["triton", "triton,torch"])
def test_background_predicts_first_and_a_later_call_tunes(store, backends):
    (a, b), deadline = operands(40, 48, 16), time.monotonic() + 120
    with tilewright.settings(mode="background", backends=backends):
        assert_right(ops.mm(a, b), exact(a, b))
        assert not list(store.glob("*.json"))
        while not list(store.glob("*.json")):
            assert_right(ops.mm(a, b), exact(a, b))
            assert time.monotonic() < deadline
