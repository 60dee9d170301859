"""Gates, residuals and norms that are folded into `mixed_mm`, against fp64."""

import pytest
import torch
from every_config import Forced, check_configs, within
from helpers import ACTIVATIONS, WHERE, randn
from hopper_simulator import check_sample, simulated

from tilewright import ops
from tilewright._core.device import DEVICES
from tilewright._gpu.program import wait_for_binaries
from tilewright.ops._mixed import vendor
from tilewright.ops._mixed.functions import FusedMixedCall

pytestmark = pytest.mark.private_api

EPS = 0.3


def case(m, n, k, form="int4", group=128, gate=False, norm=False, next_norm=None, **options):
    """Gives a call, and a check of its results. `next_norm` says what its weight is added to."""
    width, dtype = n * (1 + bool(gate)), options.get("dtype", torch.half)
    values = torch.randint(-8, 8, (k, width), dtype=torch.int8, device=WHERE)
    zero = torch.randint(-3, 3, (k // group, width), dtype=torch.int8, device=WHERE)
    scale = (2.0 ** torch.randint(-3, -1, zero.shape, device=WHERE)).to(dtype)
    zero *= group < k
    weights = (values - zero.repeat_interleave(group, 0)) * scale.repeat_interleave(group, 0)
    b = {"int4": ops.pack_int4(values), "k": values.T.contiguous().T, "n": values}[form]
    x = randn(m, k, dtype=dtype, scale=k**-0.5)
    given = vendor.Folded()._asdict() | {"a": x, "b": b, "scale": scale, "eps": EPS}
    given["zero"], sums = zero if group < k else None, x.double() @ weights.double()
    if norm:
        row = randn(m, k, dtype=torch.float32) * torch.arange(1, m + 1, device=WHERE)[:, None] / 4
        given["squares"] = torch.stack([run.square().sum(1) for run in row.split(16, 1)], 1)
        sums /= (row.double().square().mean(1, keepdim=True) + EPS).sqrt()
    if options.get("bias"):
        given["bias"] = randn(width, dtype=dtype)
        sums += given["bias"]
    if gate:
        given |= {"is_gated": True, "activation": None if gate is True else gate}
        sums = ACTIVATIONS[given["activation"]](sums[:, :n]) * sums[:, n:]
    expected = [sums]
    if next_norm is not None:
        given |= {"residual": randn(m, n, dtype=dtype), "next_norm": randn(n, dtype=dtype)}
        given["norm_adds_one"], sums = bool(next_norm), sums + given["residual"]
        squares = torch.stack([run.square().sum(1) for run in sums.split(16, 1)], 1)
        expected = [sums, sums * (given["next_norm"].double() + next_norm), squares]

    def check(results):
        for result, exact in zip(results, expected, strict=True):
            within(exact, torch.finfo(dtype).eps, options.get("atol", 1e-3))(result)

    return FusedMixedCall.of("_mixed", given), check


def cases(m, n, k, **options):
    yield case(m, n, k, gate="silu", norm=True, **options)
    yield case(m, n, k, "n", k, gate="gelu_tanh", norm=True, bias=True, **options)
    yield case(m, n, k, "k", 64, gate=True, **options)
    yield case(m, n + 8, k, group=k, next_norm=0, **options)
    yield case(m, n, k, "n", k, norm=True, next_norm=1, bias=True, **options)


def test_each_family():
    ragged = case(3, 7, 40, "n", 40, gate="relu", norm=True, next_norm=1, bias=True)
    check_configs([(Forced(call), check) for call, check in (*cases(5, 48, 640), ragged)])


def test_the_hopper_kernels_logic():
    for call, check in cases(5, 208, 2048):
        assert check_sample(simulated(call), check) == {"cooperative", "stream_k"}


def test_pytorchs_form_and_the_tuners_check():
    for call, check in cases(5, 48, 256, atol=0.1):
        results = call.plain_route()(*call.values)
        check(results if isinstance(results, tuple) else [results])
        task = Forced(call).task
        harness = task.harness(WHERE)
        results = harness.bind(vendor.WIDENED)()
        assert task.find_fault(harness.values, results) is None
        for result in results if isinstance(results, tuple) else [results]:
            kept = result[-1, -1].clone()
            result[-1, -1] += 1 + kept.abs()
            assert task.find_fault(harness.values, results)
            result[-1, -1] = kept


def test_the_first_picks_compile_and_do_not_spill():
    card = DEVICES["h100"]
    for options in ({"gate": "silu", "norm": True}, {"next_norm": 0}):
        forced = Forced(case(1, 2048, 1024, dtype=torch.bfloat16, **options)[0], card)
        for jobs in forced.start_compiling(forced.leaders[:2]):
            assert not wait_for_binaries(jobs, card)[-1].resources.spill_bytes


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("sizes", [(1, 4096, 4096), (13, 1008, 4480), (64, 784, 1152)])
def test_every_config_of_the_default_space(sizes):
    found = cases(*sizes, dtype=torch.bfloat16)
    check_configs([(Forced(call), check) for call, check in found], every=True)
