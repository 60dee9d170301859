"""`scaled_mm` and `int8_mm` against fp64 and int64."""

import random

import pytest
import torch
from every_config import Forced, check_configs, rounded_once, within
from helpers import WHERE, randn

import tilewright
from tilewright import ArgumentError, ops

pytestmark = pytest.mark.private_api

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Hopper's tensor cores keep about 14 bits of a sum of fp8 products.
PROMOTED, FAST = 3e-3, 6e-2


def fp8(*shape, dtype=E4M3):
    return randn(*shape).to(dtype)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=WHERE)


def scale(*shape, size=1.0):
    return (torch.rand(shape, device=WHERE) + 0.5) * size


def scales(kind, m, n, k, size=1.0):
    depth, width = -(-k // 128), -(-n // 128)
    shapes = {
        "tensor": ((), ()),
        "row": ((m, 1), (1, n)),
        "vectors": ((m,), (n,)),
        "tensor and column": ((1,), (1, n)),
        "block": ((m, depth), (depth, width)),
    }[kind]
    return scale(*shapes[0], size=size / k**0.5), scale(*shapes[1])


def reference(kind, a, b, scale_a, scale_b, bias=None):
    (m, k), n = a.shape, b.shape[1]
    if kind == "block":
        scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
        scale_b = torch.kron(scale_b.contiguous(), scale_b.new_ones(128, 128))[:k, :n]
    else:
        scale_a, scale_b = scale_a.reshape(-1, 1).expand(m, 1), scale_b.reshape(1, -1)
    result = (a.double() * scale_a.double()) @ (b.double() * scale_b.double())
    return result if bias is None else result + bias.double()


def exact_integers(a, b):
    return (a.cpu().long() @ b.cpu().long()).to(WHERE)


def fp8_case(m, n, k, kind, fast=False, types=(E4M3, E4M3), dtype=torch.bfloat16, biased=False):
    a, b = fp8(m, k, dtype=types[0]), fp8(n, k, dtype=types[1]).T
    pair, bias = scales(kind, m, n, k), randn(n, dtype=dtype) if biased else None
    forced = Forced.of(ops.scaled_mm, a, b, *pair, bias=bias, out_dtype=dtype, fast_accum=fast)
    expected = reference(kind, a, b, *pair, bias)
    return forced, rounded_once(expected, dtype, FAST if fast else PROMOTED)


def int8_case(m, n, k, is_scaled):
    a, b = int8(m, k), int8(n, k).T
    if not is_scaled:
        return Forced.of(ops.int8_mm, a, b), within(a.double() @ b.double(), 0, 0)
    pair, bias = scales("row", m, n, k, size=74**-2), randn(n)
    forced = Forced.of(ops.int8_mm, a, b, *pair, bias=bias, out_dtype=torch.float16)
    return forced, rounded_once(reference("row", a, b, *pair, bias), torch.float16)


@pytest.mark.parametrize("kind", ["tensor", "row", "block"])
def test_each_family_in_fp8(kind):
    check_configs([fp8_case(72, 144, 1104, kind, biased=True), fp8_case(9, 16, 1104, kind)])


@pytest.mark.parametrize("is_scaled", [False, True])
def test_each_family_in_int8(is_scaled):
    check_configs([int8_case(72, 144, 1104, is_scaled), int8_case(9, 16, 1104, is_scaled)])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("backends", ["triton", "torch"])
def test_random_fp8_problems(monkeypatch, backends, seed):
    draw = random.Random(seed)
    m, n, k = draw.choice([1, 7, 33, 70]), draw.choice([1, 16, 40, 131]), draw.choice([5, 64, 272])
    kind = ["tensor", "row", "vectors", "tensor and column", "block"][seed % 5]
    a, b = fp8(m, k, dtype=draw.choice([E4M3, E5M2])), fp8(k, n, dtype=draw.choice([E4M3, E5M2]))
    b = draw.choice([b, b.T.contiguous().T])
    dtype = draw.choice([torch.float16, torch.bfloat16, torch.float32])
    pair, bias = scales(kind, m, n, k), draw.choice([None, randn(n, dtype=dtype)])
    with tilewright.settings(backends=backends, mode="predict"):
        result = ops.scaled_mm(a, b, *pair, bias=bias, out_dtype=dtype)
    assert result.dtype is dtype
    rounded_once(reference(kind, a, b, *pair, bias), dtype, PROMOTED)(result)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("backends", ["triton", "torch"])
def test_random_int8_problems(backends, seed):
    draw = random.Random(seed)
    m, n, k = draw.choice([1, 16, 17, 70]), draw.choice([1, 16, 48, 131]), draw.choice([5, 64, 272])
    a, b = int8(m, k + 1)[:, draw.choice([slice(1, None), slice(k)])], int8(k, n)
    b = draw.choice([b, b.T.contiguous().T])
    bias, pair = int8(n).int() * 2**22 + 1, scales("row", m, n, k, size=74**-2)
    with tilewright.settings(backends=backends, mode="predict"):
        exact, scaled = ops.int8_mm(a, b, bias=bias), ops.int8_mm(a, b, *pair)
        by_column = ops.int8_mm(a, b, None, pair[1], out_dtype=torch.float32)
    assert (exact.dtype, scaled.dtype) == (torch.int32, torch.bfloat16)
    assert torch.equal(exact.long(), exact_integers(a, b) + bias)
    rounded_once(reference("row", a, b, *pair), torch.bfloat16)(scaled)
    within(exact_integers(a, b) * pair[1].double(), 3e-7, 0)(by_column)


def test_int8_is_exact_at_its_extremes(ours):
    a, b = (torch.full((size, 4096), -128, dtype=torch.int8, device=WHERE) for size in (5, 32))
    a[0, 0] = b[0, 0] = 127
    forced = Forced.of(ops.int8_mm, a, b.T)
    check_configs([(forced, within(exact_integers(a, b.T).double(), 0, 0))])


def test_block_scales_in_pytorchs_layout(ours):
    a, b, (scale_a, scale_b) = fp8(20, 384), fp8(256, 384).T, scales("block", 20, 256, 384)
    result = ops.scaled_mm(a, b, scale_a.T.contiguous().T, scale_b.T.contiguous().T)
    rounded_once(reference("block", a, b, scale_a, scale_b), torch.bfloat16, PROMOTED)(result)


@pytest.mark.parametrize("kind", ["row", "block"])
def test_tuning_finds_no_fault_and_is_stored(caplog, kind):
    a, b, pair = fp8(24, 256), fp8(144, 256).T, scales(kind, 24, 144, 256)
    assert tilewright.explain("scaled_mm", a, b, *pair).source == "measured"
    assert tilewright.explain("int8_mm", int8(24, 64), int8(32, 64).T).source == "measured"
    assert "rejected" not in caplog.text
    with tilewright.settings(mode="frozen"):
        result = ops.scaled_mm(a, b, *pair)
    rounded_once(reference(kind, a, b, *pair), torch.bfloat16, PROMOTED)(result)


def test_empty_sizes(ours):
    one, bias = torch.ones((), device=WHERE), randn(8, dtype=torch.bfloat16)
    assert ops.scaled_mm(fp8(0, 16), fp8(16, 8), one, one).shape == (0, 8)
    assert torch.equal(ops.scaled_mm(fp8(3, 0), fp8(0, 8), one, one, bias=bias), bias.expand(3, 8))
    assert torch.equal(ops.int8_mm(int8(3, 0), int8(0, 8)), int8(3, 8).int() * 0)


def test_a_bias_that_wants_a_gradient_gets_it(ours):
    bias = randn(16, dtype=torch.float32).requires_grad_()
    ops.int8_mm(int8(5, 32), int8(32, 16), *scales("row", 5, 16, 32), bias=bias).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 5))


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("a", lambda: {"a": randn(8, 256)}),
        ("b", lambda: {"b": fp8(128, 32)}),
        ("b", lambda: {"b": None}),
        ("scale_a", lambda: {"scale_a": scale(1, 8)}),
        ("scale_a", lambda: {"scale_a": scale(8, 1).double()}),
        ("scale_a", lambda: {"scale_a": 1.0}),
        ("scale_b", lambda: {"scale_b": scale(32, 2)}),
        ("scale_b", lambda: {"scale_a": scale(8, 2)}),
        ("scale_b", lambda: {"scale_b": torch.ones(1, 32, device="meta")}),
        ("bias", lambda: {"bias": randn(8)}),
        ("out_dtype", lambda: {"out_dtype": torch.int32}),
    ],
)
def test_scaled_mm_names_what_is_wrong(named, change):
    good = {"a": fp8(8, 256), "b": fp8(256, 32), "scale_a": scale(8, 1), "scale_b": scale(1, 32)}
    with pytest.raises(ArgumentError, match=f"scaled_mm: `{named}`"):
        ops.scaled_mm(**good | change())


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("a", lambda: {"a": int8(8, 64).to(torch.uint8)}),
        ("scale_b", lambda: {"scale_b": scale(8)}),
        ("scale_a", lambda: {"scale_a": int8(8, 1)}),
        ("bias", lambda: {"bias": randn(32)}),
        ("out_dtype", lambda: {"scale_a": scale(8), "out_dtype": torch.int32}),
    ],
)
def test_int8_mm_names_what_is_wrong(named, change):
    with pytest.raises(ArgumentError, match=f"int8_mm: `{named}`"):
        ops.int8_mm(**{"a": int8(8, 64), "b": int8(64, 32)} | change())


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("m", [32, 512])
def test_long_positive_sums_are_as_accurate_as_cublas(m, fast):
    a, b = (randn(size, 16384).abs().to(E4M3) for size in (m, 512))
    pair = scales("row", m, 512, 16384)
    expected = reference("row", a, b.T, *pair)
    theirs = torch._scaled_mm(a, b.T, *pair, out_dtype=torch.bfloat16, use_fast_accum=fast)
    limit = 1.05 * (theirs - expected).norm()

    def check(result):
        assert (result - expected).norm() <= limit

    check_configs([(Forced.of(ops.scaled_mm, a, b.T, *pair, fast_accum=fast), check)])


@pytest.mark.gpu
def test_an_int8_expert_past_2_to_the_31(ours):
    experts = torch.empty(130, 4096, 4096, dtype=torch.int8, device=WHERE).random_(-128, None)
    a, weights = int8(24, 4096), experts.view(-1, 4096).T
    result = ops.int8_mm(a, weights)
    for cols in (slice(64), slice(-4100, -4000), slice(-64, None)):
        assert torch.equal(result[:, cols].double(), a.double() @ weights[:, cols].double())


# Many waves, under one wave, a few rows, and a short K. Ragged in M, N and K for every tile size.
SHAPES = [(2920, 2824, 1168), (328, 776, 4624), (24, 200, 4624), (16, 40, 32)]
EVERY_CONFIG = {
    "promoted": lambda *sizes: fp8_case(*sizes, "row", biased=True),
    "fast": lambda *sizes: fp8_case(*sizes, "tensor", True, (E5M2, E4M3), torch.float16),
    "by block": lambda *sizes: fp8_case(*sizes, "block", dtype=torch.float32),
    "int8": lambda *sizes: int8_case(*sizes, is_scaled=sizes[0] < 100),
}


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_every_config_of_the_default_space(name):
    check_configs([EVERY_CONFIG[name](*sizes) for sizes in SHAPES], every=True)


@pytest.mark.parametrize("kind", ["rows", "columns of rows", "blocks", "int8"])
def test_leading_dimensions_and_scales_as_they_are_saved(ours, kind, new_compiler):
    dtype = torch.int8 if kind == "int8" else torch.float8_e4m3fn
    a, weight = (torch.randint(-4, 4, s, device=WHERE).to(dtype) for s in ((2, 3, 256), (24, 256)))
    shapes = {"rows": ((2, 3), (24,)), "blocks": ((2, 3, 2), (2, 1))}.get(
        kind, ((2, 3, 1), (24, 1))
    )
    scale_a, scale_b = (torch.rand(shape, device=WHERE).bfloat16() for shape in shapes)
    of_a = scale_a.double().view(2, 3, -1)
    of_b = scale_b.double().T if kind == "blocks" else scale_b.double().view(24, 1)
    left, right = (
        t.double() * s.repeat_interleave(256 // s.shape[-1], -1)
        for t, s in ((a, of_a), (weight, of_b))
    )
    op = ops.int8_mm if kind == "int8" else ops.scaled_mm
    for function in (op, torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)):
        found = function(a, weight.T, scale_a, scale_b, out_dtype=torch.float32)
        torch.testing.assert_close(found.double(), left @ right.T, rtol=1e-5, atol=1e-4)
