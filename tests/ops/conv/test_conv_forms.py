"""Convolutions of one to three dimensions, with groups and transposes, and their gradients.

The reference is PyTorch's own convolution and autograd, in fp64.
"""

import random
from copy import deepcopy

import pytest
import torch
from conv_layers import Layer
from every_config import Forced, check_configs, rounded_once
from helpers import DEVICE, WHERE, randn
from hopper_simulator import check_sample, simulated
from torch.nn import functional

import tilewright
from tilewright import ArgumentError, ops
from tilewright._core.device import DEVICES
from tilewright._gpu.program import wait_for_binaries
from tilewright.ops._conv.functions import convolution

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

pytestmark = [
    pytest.mark.usefixtures("new_compiler"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


def random_layer(seed):
    draw = random.Random(seed)
    dimensions = 1 + seed % 3

    def each(*choices):
        return tuple(draw.choice(choices) for _ in range(dimensions))

    taps, dilation = each(1, 2, 3, *[5] * (dimensions < 3)), each(1, 1, 1, 2, 3)
    stride = each(1, 1, 2, 3) if dimensions < 3 else each(1, 1, 2)
    sizes = [(k - 1) * d + draw.choice([1, 2, 5]) for k, d in zip(taps, dilation, strict=True)]
    groups, channels, filters = draw.choice(
        [(1, 3, 8), (1, 16, 7), (1, 8, 24), (3, 8, 4), (2, 3, 20), (6, 1, 1), (6, 1, 1), (4, 1, 2)]
    )
    return Layer(
        (draw.choice([1, 3]), groups * channels, *sizes),
        groups * filters,
        taps,
        stride,
        each(0, 0, 1, 3) if dimensions < 3 else each(0, 1),
        dilation,
        groups,
        dtype=draw.choice([FP16, BF16, FP32]),
        is_last=draw.random() < 0.7,
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_layers_by_each_family(seed):
    calls = random_layer(seed).calls(fused=[False, True, "with a residual"][seed // 3 % 3])
    check_configs([(Forced(call), check) for call, check in calls])


@pytest.mark.parametrize("seed", range(100, 112))
def test_pytorchs_candidates_and_the_tuners_check(seed):
    for call, _ in random_layer(seed).calls(fused=seed % 2 and "with a residual"):
        task = call.task(DEVICE)
        harness, expected = task.harness(WHERE), call.plain_route()(*call.values)
        for candidate in task.vendors(has_rivals=False):
            result = call.torch_route(task, candidate)(*call.values)
            torch.testing.assert_close(result, expected, rtol=0.02, atol=0.05)
            assert result.squeeze().stride() == call.empty_results().squeeze().stride()
            result = harness.bind(candidate)()
            assert task.find_fault(harness.values, result) is None
        result[(-1,) * result.dim()] += 2 + result.abs().max()
        assert task.find_fault(harness.values, result)


DEPTHWISE = {
    "7x7": ((2, 8, 9, 17), 8, (7, 7), 1, 3, 1, 8),
    "strided": ((2, 8, 9, 12), 8, (5, 5), 2, 2, 1, 8),
    "a stride past the filter": ((1, 8, 9, 12), 16, (2, 3), (3, 2), (0, 4), 1, 8),
    "a line": ((2, 8, 30), 8, (4,), 1, 3, 1, 8),
}


@pytest.mark.parametrize("kind", DEPTHWISE)
def test_depthwise_gradients_in_bands(kind):
    _, *gradients = Layer(*DEPTHWISE[kind]).calls()
    check_configs([(Forced(call), check) for call, check in gradients])
    forced, check = Forced(gradients[1][0]), gradients[1][1]
    for config in (forced.configs[0], forced.configs[-1]._replace(split=2)):
        assert config.family.name == "sliding"
        check(forced.run(config))


WHOLE, SHARED = {"cooperative", "ping_pong"}, {"sliced", "cooperative", "stream_k"}
# The layer, and the families that its three problems must have among them.
FOR_HOPPER = {
    "3x3": (((3, 64, 21, 23), 136, (3, 3), 1, 1), WHOLE | SHARED),
    "strided": (((3, 128, 15, 14), 72, (3, 2), 2, (1, 0)), WHOLE | {"sliced"}),
    "phases with no taps": (((5, 128, 15, 14), 64, (1, 1), 2), WHOLE | {"sliced"}),
    "dilated and strided": (((2, 24, 17, 19), 40, (3, 4), (2, 3), (5, 1), 2), {"sliced"}),
    "stem": (((2, 3, 30, 33), 24, (7, 7), 2, 3), {"sliced"}),
    "groups": (((2, 144, 9, 8), 144, (3, 3), (1, 2), 1, 1, 3), {"cooperative", "sliced"}),
    "a line": (((3, 80, 301), 64, (5,), 2, 2), {"cooperative", "sliced"}),
    "a volume": (((2, 96, 5, 6, 7), 64, (3, 2, 3), (2, 1, 1), (1, 0, 2), (1, 2, 1)), {"sliced"}),
    "a volume's stem": (((2, 3, 4, 9, 10), 16, (2, 3, 3), (1, 2, 2), 1), {"sliced"}),
}


@pytest.mark.parametrize("kind", FOR_HOPPER)
def test_the_hopper_kernels_logic(kind):
    layer, families = FOR_HOPPER[kind]
    found = [check_sample(simulated(call), check, 1) for call, check in Layer(*layer).calls(True)]
    assert all(found) and set().union(*found) >= families


def test_the_hopper_kernels_copy_what_tma_cannot_read():
    for call, check in Layer((2, 20, 3, 6, 7), 12, (2, 3, 3), (1, 2, 2), is_last=False).calls():
        assert check_sample(simulated(call), check, 1)


def test_a_line_may_be_longer_than_16_bits_count():
    call, check = next(Layer((1, 24, 70_000), 8, (1,), 8).calls())
    assert check_sample(simulated(call), check, 1)


@pytest.mark.private_api
@pytest.mark.parametrize(
    "layer", [FOR_HOPPER["strided"][0], FOR_HOPPER["a volume"][0], DEPTHWISE["strided"]], ids=str
)
def test_the_first_picks_compile_and_do_not_spill(layer):
    card = DEVICES["h100"]
    for call, _ in list(Layer(*layer, dtype=BF16).calls())[1:]:
        forced = Forced(call, card)
        by_kernel = {config.family.kernel: config for config in reversed(forced.leaders)}
        for jobs in forced.start_compiling(by_kernel.values()):
            assert not any(b.resources.spill_bytes for b in wait_for_binaries(jobs, card))


def test_infinity_stays_in_its_group_and_its_phase():
    layer = Layer((1, 32, 6, 6), 32, (3, 3), 2, 1, groups=2)
    depthwise = Layer((1, 8, 6, 6), 8, (3, 3), 2, 1, groups=8)
    for case in (layer, depthwise):
        case.grad[0, 3, 1, 1] = torch.inf
        call, _ = list(case.calls())[1]
        wanted = torch.ones_like(case.grad_x, dtype=torch.bool)
        width = case.x.shape[1] // case.knobs["groups"]
        wanted[0, 3 // width * width :][:width, 1:4, 1:4] = False
        for config in Forced(call).leaders:
            assert torch.equal(Forced(call).run(config).isfinite(), wanted)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(200, 206))
def test_autograd_through_the_layers_of_a_converted_model(ours, seed, transposed):
    draw, dimensions = random.Random(seed), 1 + seed % 3
    kind = getattr(torch.nn, f"Conv{'Transpose' * transposed}{dimensions}d")
    knobs = {"stride": draw.choice([1, 2]), "padding": draw.choice([0, 1]), "groups": seed % 2 + 1}
    knobs |= {"output_padding": knobs["stride"] - 1} if transposed else {}
    layer = kind(4, 6, draw.choice([2, 3]), **knobs, device=WHERE)
    x = randn(2, 4, *[4, 5, 3][:dimensions], dtype=FP32).requires_grad_()
    found = []
    for module in (layer, tilewright.convert(torch.nn.Sequential(deepcopy(layer)))[0]):
        result = module(x)
        gradients = torch.autograd.grad(result.sin().sum(), [x, *module.parameters()])
        found.append((result, *gradients))
    assert type(module) is not kind and found[1][0].stride() == found[0][0].stride()
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_second_derivatives(ours):
    x, weight = (randn(*s, dtype=FP32).requires_grad_() for s in ((2, 4, 7), (6, 2, 3)))
    found = []
    for convolve in (ops.conv1d, functional.conv1d):
        result = convolve(x, weight, None, 2, 1, 1, 2).sin().sum()
        first = torch.autograd.grad(result, (x, weight), create_graph=True)
        found.append(torch.autograd.grad(sum(g.square().sum() for g in first), (x, weight)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["conv1d", "conv3d"])
def test_unbatched_inputs_empty_batches_and_same(ours, name):
    sides = [5] * int(name[4])
    weight, bias = randn(6, 2, *[2] * len(sides), dtype=FP32).requires_grad_(), randn(6, dtype=FP32)
    for leading in ((), (0,), (2,)):
        x = randn(*leading, *sides, 4, dtype=FP32).movedim(-1, len(leading))
        for padding in (1, "same"):
            results = [
                getattr(f, name)(x, weight, bias, 1, padding, 1, 2) for f in (ops, functional)
            ]
            gradients = [torch.autograd.grad(result.sum(), weight) for result in results]
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
            assert name == "conv3d" or results[0].is_contiguous()


def test_a_frozen_store_with_no_gradients_leaves_them_to_pytorch(caplog):
    layer = Layer((2, 8, 6, 6), 8, (3, 3), 2, dtype=FP32)
    ops.conv2d(layer.x, layer.weight, stride=2)
    inputs = [layer.x.requires_grad_(), layer.weight.requires_grad_()]
    with tilewright.settings(mode="frozen"):
        found = torch.autograd.grad(ops.conv2d(*inputs, stride=2), inputs, layer.grad)
        with pytest.raises(tilewright.NotTunedError):
            ops.conv_transpose2d(layer.grad, layer.weight, stride=2)
    for gradient, exact in zip(found, (layer.grad_x, layer.grad_weight), strict=True):
        rounded_once(exact, FP32)(gradient)
    assert caplog.text.count("no result is stored") == 2


def test_a_stride_past_the_table_of_phases_goes_to_pytorch():
    x, weight = randn(1, 4, 3, dtype=FP32), randn(4, 2, 5, dtype=FP32)
    result = convolution(x, weight, stride=(2**12,), output_padding=(0,))
    torch.testing.assert_close(result, functional.conv_transpose1d(x, weight, stride=2**12))


@pytest.mark.parametrize(
    ("name", "named", "given"),
    [
        ("conv1d", "x", {"x": (2, 8, 8, 8)}),
        ("conv1d", "weight", {"weight": (4, 8, 3, 3)}),
        ("conv1d", "stride", {"stride": (1, 1)}),
        ("conv1d", "x", {"dilation": 4}),
        ("conv3d", "x", {"x": (8, 8, 8)}),
        ("conv3d", "padding", {"padding": (1, 1)}),
        ("conv3d", "x", {"x": (2, 8, 2, 8, 8)}),
    ],
)
def test_what_pytorch_refuses_gets_an_error_that_names_the_cause(name, named, given):
    given, count = dict(given), int(name[4])
    x, weight = given.pop("x", (2, 8, *[8] * count)), given.pop("weight", (4, 8, *[3] * count))
    with pytest.raises(ArgumentError, match=f"{name}: `{named}`"):
        getattr(ops, name)(randn(*x), randn(*weight), **given)
    with pytest.raises((RuntimeError, TypeError)):
        getattr(functional, name)(randn(*x), randn(*weight), **given)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("kind", [*FOR_HOPPER, *DEPTHWISE])
def test_every_config_of_the_default_space(kind):
    (batch, *shape), *rest = DEPTHWISE.get(kind) or FOR_HOPPER[kind][0]
    calls = Layer((batch * 13, *shape), *rest, dtype=BF16).calls(fused=True)
    check_configs([(Forced(call), check) for call, check in calls], every=True)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("sides", "groups"), [((2**20,), 1), ((1024, 1024), 2), ((1024, 1024), 64), ((64, 128, 128), 1)]
)
def test_tensors_past_2_to_the_31(sides, groups):
    """Only the last image is not zero, so that it alone gives the weights' gradient."""
    options = {"groups": groups, "dtype": BF16, "sums_exactly": True}
    layer = Layer((1, 64, *sides), 64, (3,) * len(sides), 2, 1, **options)
    for name in ("x", "grad"):
        one = getattr(layer, name).movedim(1, -1)
        setattr(layer, name, torch.cat([one.new_zeros(32, *one.shape[1:]), one]).movedim(-1, 1))
    *images, weights = layer.calls()
    cases = [(call, lambda result, check=check: check(result[-1:])) for call, check in images]
    check_configs([(Forced(call), check) for call, check in (*cases, weights)])
