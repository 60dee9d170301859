"""The convolutions against PyTorch's own, in fp64."""

import random
from dataclasses import replace

import pytest
import torch
from every_config import Forced, check_configs, rounded_once
from helpers import ACTIVATIONS, DTYPES, WHERE, randn
from torch.nn import functional

import tilewright
from tilewright import ArgumentError, NoKernelError, ops
from tilewright._core import settings
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Trial
from tilewright._tuner.keys import store_key

BF16, FP16 = torch.bfloat16, torch.float16
FIRST, LAST = torch.contiguous_format, torch.channels_last

pytestmark = [pytest.mark.private_api, pytest.mark.filterwarnings("ignore:Using padding='same'")]


@pytest.fixture(autouse=True)
def _strict_fp32():
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = True


def tensors(shape, filters, taps, layout=LAST, dtype=BF16, groups=1):
    depth = shape[1] // groups
    weight = randn(filters, depth, *taps, dtype=dtype, scale=(depth * taps[0] * taps[1]) ** -0.5)
    return randn(*shape, dtype=dtype).to(memory_format=layout), weight.to(memory_format=layout)


def exact(x, weight, bias=None, activation=None, residual=None, **knobs):
    with torch.backends.cudnn.flags(enabled=False):
        sums = functional.conv2d(
            x.double(), weight.double(), bias if bias is None else bias.double(), **knobs
        )
    result = ACTIVATIONS[activation](sums)
    return result if residual is None else result + residual.double()


def case(shape, filters, taps, layout=LAST, dtype=BF16, fused=False, atol=1e-4, **knobs):
    x, weight = tensors(shape, filters, taps, layout, dtype, knobs.get("groups", 1))
    if fused:
        residual = randn(*exact(x, weight, **knobs).shape, dtype=dtype).to(memory_format=layout)
        knobs |= {"bias": randn(filters, dtype=dtype), "activation": "relu", "residual": residual}
    return Forced.of(ops.conv2d, x, weight, **knobs), rounded_once(
        exact(x, weight, **knobs), dtype, atol
    )


KINDS = {
    "3x3": ((2, 72, 9, 8), 40, (3, 3), {"padding": 1}),
    "strided and dilated": ((3, 24, 11, 14), 20, (3, 2), {"stride": (2, 3), "dilation": (1, 2)}),
    "1x1": ((3, 48, 4, 6), 24, (1, 1), {}),
    "strided 1x1": ((3, 48, 7, 6), 24, (1, 1), {"stride": 2}),
    "stem": ((2, 3, 20, 22), 16, (7, 7), {"stride": 2, "padding": 3}),
    "depthwise": ((2, 24, 9, 7), 48, (3, 3), {"padding": 1, "groups": 24}),
    "wide depthwise": ((2, 24, 6, 19), 24, (5, 7), {"padding": (2, 3), "groups": 24}),
}


@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_family(kind, layout):
    *sizes, knobs = KINDS[kind]
    forced, check = case(*sizes, layout, fused=True, **knobs)
    check_configs([(forced, check)])
    if "depthwise" not in kind and not forced.task.problem.plain_product:
        check(forced.run(forced.leaders[0]._replace(pack_a=1)))


@pytest.mark.parametrize("seed", range(10))
def test_sliding_strips_read_nothing_outside_the_image(seed):
    """The image is a window of one whose other pixels are NaN."""
    draw = random.Random(seed)
    taps = (draw.choice([3, 4, 5]), draw.choice([2, 3, 5]))
    knobs = {"stride": (draw.choice([1, 2]), draw.choice([1, 2, 3])), "groups": 6}
    knobs |= {"padding": (draw.choice([0, 1, 2, 7]), draw.choice([0, 2, 9]))}
    sides = (taps[0] + draw.choice([0, 4]), taps[1] + draw.choice([0, 8, 19]))
    x, weight = tensors((2, 6, *sides), draw.choice([6, 12]), taps, LAST, DTYPES[seed % 3], 6)
    around = functional.pad(x, (9, 9, 1, 1), value=torch.nan).contiguous(memory_format=LAST)
    forced = Forced.of(ops.conv2d, around[:, :, 1:-1, 9:-9], weight, **knobs)
    config = draw.choice(
        [c for c in forced.configs if c.family.name == "sliding" and c.block_k <= 7]
    )
    config = config._replace(split=1 + seed % 3)
    rounded_once(exact(x, weight, **knobs), x.dtype)(forced.run(config))


@pytest.mark.parametrize("kind", ["3x3", "1x1", "depthwise"])
def test_add_relu_comes_after_the_residual(kind):
    *sizes, knobs = KINDS[kind]
    x, weight = tensors(*sizes, groups=knobs.get("groups", 1))
    sums = exact(x, weight, **knobs)
    knobs = knobs | {"activation": "add_relu", "residual": torch.randn_like(sums).to(BF16)}
    expected = (sums + knobs["residual"]).clamp(min=0)
    check_configs([(Forced.of(ops.conv2d, x, weight, **knobs), rounded_once(expected, BF16))])
    with tilewright.settings(backends="torch"):
        rounded_once(expected, BF16, 0.03)(ops.conv2d(x, weight, **knobs))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.oldest_only
def test_random_convolutions(ours, seed):
    draw = random.Random(seed)

    def pair(*choices):
        return draw.choice(choices), draw.choice(choices)

    channels, is_depthwise = draw.choice([1, 3, 8, 20, 32]), seed % 4 == 0
    taps, stride, dilation = pair(1, 1, 2, 3, 5), pair(1, 1, 2, 3), pair(1, 1, 1, 2)
    padding = draw.choice([0, pair(0, 1, 3), "valid", "same" if stride == (1, 1) else 1])
    sizes = [(k - 1) * d + draw.choice([1, 2, 8]) for k, d in zip(taps, dilation, strict=True)]
    filters = channels * draw.choice([1, 2]) if is_depthwise else draw.choice([1, 7, 24])
    knobs = {"stride": stride, "padding": padding, "dilation": dilation}
    knobs["groups"] = channels if is_depthwise else 1
    layout, dtype = draw.choice([FIRST, LAST]), DTYPES[seed % 3]
    shape = (draw.choice([1, 3]), channels, *sizes)
    x, weight = tensors(shape, filters, taps, layout, dtype, knobs["groups"])
    if draw.random() < 0.3:  # a window of something larger, off its alignment
        x = functional.pad(x, (1, 0, 0, 2, 1, 0)).contiguous(memory_format=layout)[:, 1:, :-2, 1:]
    theirs = functional.conv2d(x, weight, **knobs)
    n, _, height, width = theirs.shape
    residual = draw.choice([None, theirs.shape, (filters, 1, 1), (n, 1, height, width), (width,)])
    extras = {
        "bias": draw.choice([None, randn(filters, dtype=dtype)]),
        "activation": draw.choice(list(ACTIVATIONS)),
        "residual": residual and randn(*residual, dtype=dtype),
    }
    expected = exact(x, weight, **extras, **knobs)
    result = ops.conv2d(x, weight, **extras, **knobs)
    rounded_once(expected, dtype)(result)
    forced = Forced.of(ops.conv2d, x, weight, **knobs)
    if not (is_depthwise and channels > 1) and not forced.task.problem.plain_product:
        packing = [config._replace(pack_a=1) for config in forced.leaders]
        for config in packing:
            rounded_once(exact(x, weight, **knobs), dtype)(forced.run(config))
    with tilewright.settings(backends="torch"):
        rounded_once(expected, dtype, 8 * torch.finfo(dtype).eps + 1e-4)(
            ops.conv2d(x, weight, **extras, **knobs)
        )


@pytest.mark.parametrize("backends", ["triton", "torch"])
@pytest.mark.parametrize("taps", [(1, 1), (3, 3)])
@pytest.mark.parametrize("x_layout", [FIRST, LAST], ids=str)
@pytest.mark.parametrize("weight_layout", [FIRST, LAST], ids=str)
def test_the_result_has_pytorchs_memory_format(weight_layout, x_layout, taps, backends):
    x, weight = tensors((2, 8, 6, 6), 8, taps, x_layout, torch.float32)
    weight = weight.clone(memory_format=FIRST).to(memory_format=weight_layout)
    with tilewright.settings(backends=backends, mode="predict"):
        result = ops.conv2d(x, weight)
    assert result.stride() == functional.conv2d(x, weight).stride()
    rounded_once(exact(x, weight), torch.float32)(result)


def test_an_unbatched_input_and_lists_for_pairs(ours):
    x, weight = tensors((1, 8, 7, 7), 4, (3, 3))
    residual, knobs = (
        randn(4, 4, 5, dtype=BF16),
        {"stride": [2, 1], "padding": [1, 0], "dilation": [1]},
    )
    result = ops.conv2d(x[0], weight, residual=residual, **knobs)
    rounded_once(exact(x[0], weight, residual=residual, **knobs), BF16)(result)


def test_infinity_reaches_only_the_windows_that_hold_it():
    """A stem's loads run on into the next pixels, which a weight of zero would not cancel."""
    x, weight = tensors((1, 3, 16, 32), 16, (7, 7))
    x[0, :, 8, 16] = torch.inf
    forced = Forced.of(ops.conv2d, x, weight, stride=2, padding=3)
    for config in forced.leaders:
        result = forced.run(config._replace(pack_a=1))
        assert torch.equal(result.isfinite(), exact(x, weight, stride=2, padding=3).isfinite())


def test_an_empty_batch(ours):
    assert ops.conv2d(*tensors((0, 8, 7, 7), 4, (3, 3))).shape == (0, 4, 5, 5)


@pytest.mark.parametrize("kind", ["3x3", "1x1", "depthwise"])
@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
@pytest.mark.oldest_only
def test_cudnn_races_our_kernels_and_nothing_is_rejected(caplog, kind, layout):
    *sizes, knobs = KINDS[kind]
    x, weight = tensors(*sizes, layout, groups=knobs.get("groups", 1))
    knobs = knobs | {"bias": randn(len(weight), dtype=BF16), "activation": "relu"}
    with caplog.at_level("INFO", "tilewright"):
        found = tilewright.explain("conv2d", x, weight, **knobs)
    timed = [option for option in (found.choice, *found.runners_up) if option.measured_us]
    assert {option.backend for option in timed} == {"triton", "torch"}
    assert any(option.params.get("layout") for option in timed)
    assert "rejected" not in caplog.text
    with tilewright.settings(mode="frozen"):
        rounded_once(exact(x, weight, **knobs), BF16, 0.03)(ops.conv2d(x, weight, **knobs))


def test_the_key_holds_the_dtype_and_the_strides(store):
    with tilewright.settings(backends="torch"):
        for layout, dtype in ((FIRST, BF16), (LAST, BF16), (LAST, torch.float32), (LAST, BF16)):
            ops.conv2d(*tensors((2, 8, 6, 6), 8, (3, 3), layout, dtype))
    assert len(list(store.glob("*.json"))) == 3


@pytest.mark.oldest_only
@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
def test_groups_and_transposes_are_tuned(store, layout):
    x, weight = tensors((2, 8, 6, 5), 8, (3, 3), layout, torch.float32, groups=2)
    bias, knobs = randn(8, dtype=torch.float32), (2, 1, (1, 0), 2, (1, 2))
    for ours, theirs, args in (
        (ops.conv2d, functional.conv2d, (x, weight, bias, 1, 1, 1, 2)),
        (ops.conv_transpose2d, functional.conv_transpose2d, (x, weight, bias, *knobs)),
    ):
        result, expected = ours(*args), theirs(*args)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, check_stride=True)
        found = tilewright.explain(ours, *args)
        assert found.source == "stored" and found.runners_up[0].measured_us
        with tilewright.settings(backends="triton", mode="predict"):
            torch.testing.assert_close(
                ours(*args), expected, rtol=1e-4, atol=1e-4, check_stride=True
            )
    with tilewright.settings(backends="triton"), pytest.raises(NoKernelError):
        ops.conv_transpose2d(x, weight, stride=17, groups=2)


def test_with_one_candidate_nothing_is_timed(store):
    x, weight = tensors((4, 8, 1, 1), 8, (1, 1), FIRST, torch.float32, groups=2)
    for mode in ("tune", "frozen"):
        with tilewright.settings(mode=mode, backends="torch"):
            rounded_once(exact(x, weight, groups=2), torch.float32)(ops.conv2d(x, weight, groups=2))
    assert not list(store.glob("*.json"))


def test_the_best_layout_is_the_one_that_measured_faster(store):
    x, weight = tensors((2, 16, 6, 6), 16, (3, 3), FIRST)
    best = ops.best_conv_layout(x, weight, padding=1)
    with tilewright.settings(mode="frozen"):
        assert ops.best_conv_layout(x.to(memory_format=LAST), weight, padding=1) is best
        times_us = {
            layout: tilewright.explain(
                "conv2d", x.to(memory_format=layout), weight.to(memory_format=layout), padding=1
            ).choice.measured_us
            for layout in (FIRST, LAST)
        }
    assert times_us[best] == min(times_us.values())


def test_gradients_and_autocast(ours):
    x, weight = (t.requires_grad_() for t in tensors((2, 8, 6, 6), 4, (3, 3), dtype=torch.float32))
    result = ops.conv2d(x, weight, padding=1, activation="silu")
    expected = torch.autograd.grad(
        exact(x, weight, padding=1, activation="silu").sum(), (x, weight)
    )
    torch.testing.assert_close(
        torch.autograd.grad(result.sum(), (x, weight)), expected, rtol=1e-3, atol=1e-3
    )
    with torch.autocast(WHERE.type, dtype=BF16):
        result = ops.conv2d(x, weight.to(BF16))
    assert result.dtype is BF16
    rounded_once(exact(x.to(BF16), weight.to(BF16)), BF16)(result)


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("x", lambda: {"x": randn(8, 8)}),
        ("x", lambda: {"x": randn(2, 6, 8, 8)}),
        ("x", lambda: {"x": randn(2, 8, 2, 8)}),
        ("x", lambda: {"x": randn(2, 8, 0, 8), "padding": 2}),
        ("x", lambda: {"dilation": 4}),
        ("weight", lambda: {"weight": randn(4, 8, 3)}),
        ("weight", lambda: {"weight": randn(4, 8, 3, 3, dtype=BF16)}),
        ("weight", lambda: {"weight": randn(3, 4, 3, 3), "groups": 2}),
        ("bias", lambda: {"bias": randn(8)}),
        ("bias", lambda: {"bias": randn(4).float()}),
        ("stride", lambda: {"stride": 0}),
        ("stride", lambda: {"stride": (1, 1, 1)}),
        ("stride", lambda: {"stride": 1.5}),
        ("padding", lambda: {"padding": -1}),
        ("padding", lambda: {"padding": "full"}),
        ("padding", lambda: {"padding": "same", "stride": 2}),
        ("dilation", lambda: {"dilation": 0}),
        ("groups", lambda: {"groups": 0}),
    ],
)
def test_what_pytorch_refuses_gets_an_error_that_names_the_cause(named, change):
    given = {"x": randn(2, 8, 8, 8), "weight": randn(4, 8, 3, 3)} | change()
    with pytest.raises(ArgumentError, match=f"conv2d: `{named}`"):
        ops.conv2d(**given)
    with pytest.raises((RuntimeError, TypeError)):
        functional.conv2d(given.pop("x"), **given)


def test_other_errors():
    x, weight = randn(2, 8, 8, 8), randn(8, 8, 3, 3)
    for named, call in (
        ("activation", lambda: ops.conv2d(x, weight, activation="tanh")),
        ("residual", lambda: ops.conv2d(x, weight, residual=x)),
        ("output_padding", lambda: ops.conv_transpose2d(x, weight, output_padding=1)),
        ("padding", lambda: ops.conv_transpose2d(x, weight, padding="same")),
        ("stride", lambda: ops.best_conv_layout(x, weight, stride=0)),
    ):
        with pytest.raises(ArgumentError, match=f"`{named}`"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
def test_images_past_2_to_the_31(layout):
    x = torch.empty(33, 64, 1024, 1024, dtype=BF16, device=WHERE, memory_format=layout).normal_()
    _, weight = tensors((1, 64, 1, 1), 64, (3, 3), layout)
    right = rounded_once(exact(x[-1:, :, -9:], weight, padding=1)[..., 1:, :], BF16)
    forced = Forced.of(ops.conv2d, x, weight, padding=1)
    check_configs([(forced, lambda result: right(result[-1:, :, -8:]))])


EVERY_CONFIG = {
    "3x3": lambda: [
        case((37, 136, 27, 29), 264, (3, 3), padding=1),
        case((1, 264, 13, 15), 264, (3, 3), padding=1),
    ],
    "channels-first and fused": lambda: [
        case(
            (20, 72, 31, 57),
            136,
            (3, 2),
            FIRST,
            FP16,
            True,
            stride=2,
            dilation=(2, 1),
            padding=(2, 0),
        )
    ],
    "stem": lambda: [case((9, 3, 111, 125), 72, (7, 7), stride=2, padding=3)],
    "1x1": lambda: [case((9, 264, 28, 30), 200, (1, 1), FIRST, fused=True)],
    "fp32": lambda: [case((5, 40, 27, 29), 72, (3, 3), dtype=torch.float32, padding=1)],
    "depthwise": lambda: [
        case((5, 136, 27, 29), 136, (3, 3), layout, stride=stride, padding=1, groups=136)
        for layout, stride in ((LAST, 1), (FIRST, 2))
    ],
    "wide depthwise": lambda: [
        case((5, 136, 27, 29), 136, (7, 7), fused=True, padding=3, groups=136)
    ],
}


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("name", EVERY_CONFIG)
def test_every_config_of_the_default_space(name):
    check_configs(EVERY_CONFIG[name](), every=True)


@pytest.mark.gpu
def test_tf32_follows_cudnns_setting():
    torch.backends.cudnn.allow_tf32 = True
    forced, check = case((37, 72, 27, 29), 136, (3, 3), dtype=torch.float32, atol=3e-3, padding=1)
    assert forced.task.problem.tf32
    check_configs([(forced, check)])


def test_a_stored_result_of_a_removed_family_opens_and_is_tuned_again(store, command):
    x, weight = tensors((1, 8, 5, 5), 8, (3, 3), groups=8)
    task = Forced.of(ops.conv2d, x, weight, groups=8).task
    removed = replace(task.rank(("triton",), "default")[0].candidate, family="depthwise_across")
    scope = Scope(settings.BACKENDS, settings.current().effort)
    trials = {removed: Trial(removed, samples_us=(0.001,))}
    catalogue.merge(store, [Entry(store_key(task), trials, {scope: removed})])
    for line in ("cache list", f"report -o {store}/report.html"):
        assert command(line)[0] == 0
    assert "depthwise_across" in command("cache list")[1]
    assert "depthwise_across" not in tilewright.explain(ops.conv2d, x, weight, groups=8).choice.name
    rounded_once(exact(x, weight, groups=8), BF16)(ops.conv2d(x, weight, groups=8))
    assert next(catalogue.entries(store)).winners[scope] != removed
