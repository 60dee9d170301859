"""`mixed_mm` and `pack_int4` against fp64."""

import random

import pytest
import torch
from every_config import Forced, check_configs, rounded_once
from helpers import WHERE, randn

import tilewright
from tilewright import ArgumentError, ops

pytestmark = pytest.mark.private_api

BF16, FP16 = torch.bfloat16, torch.float16


def integers(bits, *shape):
    limit = 2 ** (bits - 1)
    return torch.randint(-limit, limit, shape, dtype=torch.int8, device=WHERE)


def arguments(m, n, k, weights, group=None, dtype=BF16, scale_dtype=None):
    """`weights` is "int4", or the contiguous axis of int8. Returns a, b, scale and the product."""
    bits = 4 if weights == "int4" else 8
    a = randn(m, k, dtype=dtype, scale=k**-0.5)
    b = integers(bits, n, k).T if weights == "k" else integers(bits, k, n)
    shape = (k // group, n) if group else (n,)
    scale = ((torch.rand(shape, device=WHERE) + 0.5) * 2.0 ** (2 - bits)).to(scale_dtype or dtype)
    if group:  # the scale, and each scaled weight, is rounded to the type of `a`
        widened = (b.double() * scale.to(dtype).double().repeat_interleave(group, 0)).to(dtype)
    else:
        widened = b.double() * scale.double()
    return a, ops.pack_int4(b) if bits == 4 else b, scale, a.double() @ widened.double()


def case(m, n, k, weights, group=None, dtype=BF16, scale_dtype=None):
    *inputs, product = arguments(m, n, k, weights, group, dtype, scale_dtype)
    bias = randn(n, dtype=dtype)
    return Forced.of(ops.mixed_mm, *inputs, bias=bias), rounded_once(product + bias, dtype, 2e-4)


@pytest.mark.parametrize("weights", ["k", "n", "int4"])
@pytest.mark.parametrize("group", [None, 32, 128])
def test_each_family(weights, group):
    check_configs([case(5, 80, 640, weights, group, FP16 if group == 32 else BF16)])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backends", ["triton", "torch"])
def test_random_problems(backends, seed):
    draw = random.Random(seed)
    k, group = draw.choice([(7, None), (100, None), (100, 20), (192, 96), (256, 64), (48, 1)])
    m, n, dtype = (
        draw.choice([1, 9, 32, 70]),
        draw.choice([1, 30, 64, 131]),
        draw.choice([BF16, FP16]),
    )
    weights, scale_dtype = ["k", "n", "int4"][seed % 3], draw.choice([None, torch.float32])
    *inputs, product = arguments(m, n, k, weights, group, dtype, scale_dtype)
    with tilewright.settings(backends=backends, mode="predict"):
        result = ops.mixed_mm(*inputs, group_size=group)
    assert result.dtype is dtype
    rounded_once(product, dtype, 2e-4 if backends == "triton" else 4 * torch.finfo(dtype).eps)(
        result
    )


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("weights", ["k", "n", "int4"])
def test_every_value_is_widened_exactly(weights, dtype):
    values = torch.arange(128 * 64, device=WHERE).view(128, 64) * 37 // 5
    b = (values % 16 - 8 if weights == "int4" else values % 256 - 128).to(torch.int8)
    stored = {"k": b.T.contiguous().T, "n": b, "int4": ops.pack_int4(b.clamp(-8, 7))}[weights]
    forced = Forced.of(ops.mixed_mm, torch.eye(128, dtype=dtype, device=WHERE), stored)
    check_configs([(forced, rounded_once(b.double(), torch.float64, 0))])


def test_the_packed_format_is_the_released_one():
    """Users save packed weights, so this may never change."""
    b = torch.zeros(70, 2, dtype=torch.int8)
    b[0, 0], b[16, 0], b[32, 0], b[48, 0], b[1, 1], b[69, 1] = 1, 2, 3, -8, -1, 7
    expected = torch.zeros(32, 2, dtype=torch.int16)
    expected[0, 0], expected[1, 1], expected[21, 1] = 0x8321 - 0x10000, 0x000F, 0x0007
    assert torch.equal(ops.pack_int4(b), expected)
    assert ops.pack_int4(b.T.contiguous().T).is_contiguous()


def test_tuning_finds_no_fault_and_is_stored(caplog):
    *inputs, product = arguments(4, 64, 256, "int4", 128)
    assert tilewright.explain("mixed_mm", *inputs).source == "measured"
    assert "rejected" not in caplog.text
    with tilewright.settings(mode="frozen"):
        rounded_once(product, BF16)(ops.mixed_mm(*inputs))


def test_empty_sizes(ours):
    bias = randn(8)
    for b in (integers(4, 0, 8), ops.pack_int4(integers(4, 0, 8))):
        assert torch.equal(ops.mixed_mm(randn(3, 0), b, bias, bias=bias), bias.expand(3, 8))
    assert ops.mixed_mm(randn(0, 64), ops.pack_int4(integers(4, 64, 8))).shape == (0, 8)


def test_the_input_gets_its_gradient(ours):
    a, b, scale = randn(4, 64).requires_grad_(), integers(4, 64, 16), randn(16)
    ops.mixed_mm(a, ops.pack_int4(b), scale).sum().backward()
    rounded_once((b.double() * scale).sum(1).expand(4, 64), FP16, 3e-2)(a.grad)


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("a", lambda: {"a": randn(4, 128).float()}),
        ("b", lambda: {"b": randn(128, 16)}),
        ("b", lambda: {"b": integers(8, 64, 16)}),
        ("b", lambda: {"b": ops.pack_int4(integers(4, 256, 16))}),
        ("scale", lambda: {"scale": randn(128)}),
        ("scale", lambda: {"scale": randn(3, 16)}),
        ("scale", lambda: {"scale": randn(16, 2)}),
        ("zero", lambda: {"scale": randn(2, 16), "zero": randn(16)}),
        ("scale", lambda: {"scale": integers(8, 16)}),
        ("bias", lambda: {"bias": randn(4, 16)}),
    ],
)
def test_an_error_names_what_is_wrong(named, change):
    with pytest.raises(ArgumentError, match=f"mixed_mm: `{named}`"):
        ops.mixed_mm(**{"a": randn(4, 128), "b": integers(8, 128, 16)} | change())


@pytest.mark.parametrize("b", [[1], torch.zeros(8, 8), torch.full((8, 8), 8, dtype=torch.int8)])
def test_pack_int4_refuses_what_it_would_damage(b):
    with pytest.raises(ArgumentError, match="pack_int4: `b` must"):
        ops.pack_int4(b)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("weights", "group", "dtype", "scale_dtype"),
    [
        ("k", None, BF16, None),
        ("k", 64, FP16, None),
        ("n", None, FP16, torch.float32),
        ("n", 32, BF16, torch.float32),
        ("int4", 128, BF16, None),
        ("int4", None, FP16, None),
    ],
)
def test_every_config_of_the_default_space(weights, group, dtype, scale_dtype):
    shapes = [(1, 1008, 4480), (13, 35024, 640), (32, 2000, 4480), (300, 784, 1152)]
    check_configs([case(*s, weights, group, dtype, scale_dtype) for s in shapes], every=True)


def zero_point_case(m, n, k, weights, group, dtype, zero_dtype):
    a, b, scale, _ = arguments(m, n, k, "n" if weights == "int4" else weights, group, dtype)
    bits = 4 if weights == "int4" else 8
    b, zero = b >> 8 - bits, integers(bits, *scale.shape).to(zero_dtype)
    zero = zero + 0.5 if zero.is_floating_point() and bits == 4 else zero
    of_zero, of_scale = (t.double().repeat_interleave(group, 0) for t in (zero, scale))
    product = a.double() @ ((b - of_zero) * of_scale).to(dtype).double()
    forced = Forced.of(ops.mixed_mm, a, ops.pack_int4(b) if bits == 4 else b, scale, zero=zero)
    assert WHERE.type != "cuda" or any(c.family.kernel == "hopper" for c in forced.configs)
    return forced, rounded_once(product, dtype, 2e-4)


ZERO_POINTS = [
    ("int4", 128, BF16, torch.int8),
    ("int4", 32, FP16, torch.int32),
    ("int4", 64, BF16, BF16),
    ("k", 128, BF16, torch.int8),
    ("n", 64, FP16, FP16),
]


@pytest.mark.parametrize("kind", ZERO_POINTS, ids=str)
def test_each_family_subtracts_zero_points_by_group(kind):
    check_configs([zero_point_case(5, 80, 640, *kind)])


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("kind", ZERO_POINTS, ids=str)
def test_every_config_with_zero_points(kind):
    shapes = [(13, 35024, 640), (300, 784, 1152)]
    check_configs([zero_point_case(*shape, *kind) for shape in shapes], every=True)


def saved_in_groups(k, group, packs):
    weights = torch.randint(-8, 8, (k, 32), dtype=torch.int8, device=WHERE)
    a, scale = randn(4, k, scale=k**-0.5), randn(-(-k // group), 32, scale=0.25)
    exact = a.double() @ (weights * scale.double().repeat_interleave(group, 0)[:k])
    return (a, ops.pack_int4(weights) if packs else weights, scale), exact


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(("k", "group"), [(960, 128), (200, 64), (100, 48), (256, 64), (96, 128)])
def test_the_last_group_may_be_short(k, group, packs, backend, caplog):
    arguments, exact = saved_in_groups(k, group, packs)
    with tilewright.settings(backends=backend, effort="quick"):
        found = ops.mixed_mm(*arguments, group_size=group)
    torch.testing.assert_close(found.double(), exact, rtol=5e-3, atol=5e-3)
    assert not caplog.records


@pytest.mark.gpu
@pytest.mark.parametrize("packs", [False, True])
def test_every_config_with_a_short_last_group(packs):
    arguments, exact = saved_in_groups(960, 128, packs)

    def check(found):
        torch.testing.assert_close(found.double(), exact, rtol=5e-3, atol=5e-3)

    check_configs([(Forced.of(ops.mixed_mm, *arguments, group_size=128), check)], every=True)


def test_a_group_is_inferred_only_if_it_is_a_power_of_two_or_all_of_k(ours):
    (a, b, scale), exact = saved_in_groups(480, 64, packs=False)
    with pytest.raises(tilewright.ArgumentError, match=r"groups of 60 .* give `group_size`"):
        ops.mixed_mm(a, b, scale)
    found = ops.mixed_mm(a, b, scale, group_size=64)
    torch.testing.assert_close(found.double(), exact, rtol=5e-3, atol=5e-3)
    for rows, group in ((scale[:1], 480), (scale.repeat(2, 1)[:15], 32)):
        assert torch.equal(ops.mixed_mm(a, b, rows), ops.mixed_mm(a, b, rows, group_size=group))


def test_groups_that_divide_k_keep_the_key_that_they_had_without_group_size():
    arguments, _ = saved_in_groups(256, 64, packs=False)
    stated, inferred = (Forced.of(ops.mixed_mm, *arguments, group_size=g).task for g in (64, None))
    assert stated.key() == inferred.key() and "group_size" not in stated.key()["problem"]


def test_group_size_in_a_graph(ours, new_compiler):
    arguments, exact = saved_in_groups(200, 64, packs=True)
    compiled = torch.compile(ops.mixed_mm, backend="aot_eager", fullgraph=True, dynamic=True)
    found = compiled(*arguments, group_size=64)
    torch.testing.assert_close(found.double(), exact, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(
    ("group", "has_scale", "cause"),
    [(64, True, r"`scale` .* need \[15, 32\]"), (0, True, "positive"), (128, False, "no `scale`")],
)
def test_a_group_size_that_does_not_fit_is_refused(group, has_scale, cause):
    arguments, _ = saved_in_groups(960, 128, packs=False)
    with pytest.raises(tilewright.ArgumentError, match=cause):
        ops.mixed_mm(*arguments[: 2 + has_scale], group_size=group)


@pytest.mark.parametrize("weights", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(
    ("shape", "zero_dtype"), [((3, 40), torch.int8), ((40,), FP16), ((), torch.int32)], ids=str
)
def test_zero_points_and_fp8_weights(weights, shape, zero_dtype, caplog):
    a, values = randn(5, 192, scale=0.05), integers(4, 192, 40)
    b = {"int4": ops.pack_int4(values), "int8": values, "fp8": values.to(torch.float8_e4m3fn)}
    zero = integers(4, *shape).to(zero_dtype)
    scale = 2.0 ** torch.randint(-3, 0, shape, device=WHERE).half()  # so that nothing is rounded
    rows = [t.double().expand(3, 40).repeat_interleave(64, 0) for t in (zero, scale)]
    check = rounded_once(a.double() @ ((values - rows[0]) * rows[1]), FP16)
    check_configs([(Forced.of(ops.mixed_mm, a, b[weights], scale, zero=zero), check)])
    for backend in ("triton", "torch"):
        with tilewright.settings(backends=backend, effort="quick"):
            check(ops.mixed_mm(a, b[weights], scale, zero=zero))
    assert "rejected" not in caplog.text


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
@pytest.mark.parametrize("runs_kernels", [True, False])
def test_leading_dimensions_and_scales_as_they_are_saved(ours, leading, runs_kernels, monkeypatch):
    if not runs_kernels:
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    a = randn(64, *leading, scale=0.1).movedim(0, -1).requires_grad_()
    weight, scale = integers(4, 16, 64), torch.full((16, 1), 0.25, device=WHERE)
    zero = torch.arange(16, dtype=torch.uint8, device=WHERE)[:, None]
    exact = (weight.double() - zero) * scale
    found = ops.mixed_mm(a, weight.T, scale, zero=zero)
    rounded_once(a.detach().double() @ exact.T, FP16)(found)
    found.sum().backward()
    rounded_once(exact.sum(0).expand(a.shape), FP16)(a.grad)
