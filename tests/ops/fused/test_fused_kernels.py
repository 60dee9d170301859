"""Every fusion by every family, and by its unfused rival, against fp64."""

import random

import pytest
import torch
from every_config import Forced, check_configs, within
from helpers import ACTIVATIONS, DEVICE, WHERE, randn
from hopper_simulator import check_sample, simulated

from tilewright._core.device import DEVICES
from tilewright._gpu.program import wait_for_binaries
from tilewright.ops._fused import vendor
from tilewright.ops._fused.functions import FusedCall
from tilewright.ops._fused.problem import Fused

pytestmark = pytest.mark.private_api

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EPS = 0.3


def case(kind, m, widths, k, dtype=BF16, layouts="ttt", biases="", norm=False, **options):
    """Gives the arguments of a call. Weight `i` has a bias if `biases` holds `i`."""
    given = {"x": randn(m, k, dtype=dtype, scale=3 if norm else 1), "kind": kind, **options}
    for index, (n, layout) in enumerate(zip(widths, layouts, strict=False)):
        weight = randn(*(n, k) if layout == "t" else (k, n), dtype=dtype, scale=k**-0.5)
        given[f"b{index}"] = weight if layout == "t" else weight.T
        given[f"bias{index}"] = randn(n, dtype=dtype) if str(index) in biases else None
    if kind == "gate_gradient":
        given["gate"], given["up"] = randn(m, 2 * widths[0], dtype=dtype).chunk(2, 1)
    if kind == "rotary":
        size = given.pop("head_size")
        given["cos"], given["sin"] = randn(
            2, m, size - given.get("unrotated", 0), dtype=dtype
        ).cos()
        if given.pop("head_norms", False):
            given["head_norm0"], given["head_norm1"] = randn(2, size, dtype=dtype)
    return given | {"norm": randn(k, dtype=dtype) if norm else None, "eps": EPS}


def normalised(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight


def turned(sums, given, weight):
    cos, sin = given["cos"][:, None], given["sin"][:, None]
    size = cos.shape[2]
    heads = sums.view(len(sums), -1, size + given.get("unrotated", 0))
    heads = heads.clone() if weight is None else normalised(heads, weight)
    own = torch.arange(size, device=WHERE)
    partners = own ^ 1 if given.get("interleaved") else (own + size // 2) % size
    heads[..., own] = heads[..., own] * cos + heads[..., partners] * (own - partners).sign() * sin
    return heads.flatten(1)


def exact(given):
    """The derivatives are autograd's."""
    x, kind = given["x"].double(), given["kind"]
    if given.get("norm_adds_one"):
        norms = [
            name for name in ("norm", "head_norm0", "head_norm1") if given.get(name) is not None
        ]
        given = given | {name: 1 + given[name].double() for name in norms}
    if given["norm"] is not None:
        x = normalised(x, given["norm"])
    sums = [
        x @ given[f"b{i}"].double().T + (0 if given[f"bias{i}"] is None else given[f"bias{i}"])
        for i in range(3)
        if f"b{i}" in given
    ]
    for index in range(2 * (kind == "rotary")):
        weight = given.get(f"head_norm{index}")
        sums[index] = turned(sums[index], given, weight)
    if kind in ("linears", "rotary", "logits"):
        return sums
    gate, up = (given["gate"], given["up"]) if kind == "gate_gradient" else sums
    gate, up = (t.detach().double().requires_grad_() for t in (gate, up))
    result = ACTIVATIONS[given.get("activation")](gate) * up
    seed = sums[0] if kind == "gate_gradient" else torch.ones_like(result)
    slopes = list(torch.autograd.grad(result, (gate, up), seed))
    values = {"gate": [], "gate_with_sums": sums}.get(kind, slopes)
    if given.get("gate_half") is not None:
        values = [torch.cat(values[:: -1 if given["gate_half"] else 1], 1)]
    return [result.detach()] * (kind != "gate_gradient") + values


def checker(given, roundings=1):
    eps = torch.finfo(given["x"].dtype).eps
    rounds_early = given["norm"] is not None or roundings > 1 or "cos" in given
    checks = [within(value, eps, 16 * eps * rounds_early + 3e-4) for value in exact(given)]

    def check(results):
        assert len(results) == len(checks) + 2 * (given["kind"] == "logits")
        for check_one, result in zip(checks, results, strict=False):
            check_one(result)
        if given["kind"] == "logits":
            logits, largest, total = results
            if cap := given.get("cap"):
                logits = cap * torch.tanh(logits.double() / cap)
                within(logits.amax(1), 0, 1e-5)(largest[:, 0])
            else:
                assert torch.equal(largest[:, 0], logits.amax(1).float())
            within(logits.double().logsumexp(1, keepdim=True), 0, 1e-5)(largest + total.log())

    return check


def forced(given, device=DEVICE):
    return Forced(FusedCall.of("_fused", given), device)


def cases(m, n, k):
    """`n` is a multiple of 16, so that tiles can end where a weight does."""
    yield case("gate", m, (n + 8, n + 8), k, activation="silu")
    yield case("gate", m, (n, n), k, FP16, "nn", "1", activation="gelu_tanh")
    yield case("gate_with_sums", m, (n, n), k, biases="01", activation="gelu")
    yield case("gate_with_sums", m, (n + 8, n + 8), k, activation="silu", gate_half=1)
    yield case("gate_with_slopes", m, (n, n), k, activation="gelu_tanh")
    yield case("gate_gradient", m, (n + 8,), k, layouts="n", activation="silu")
    yield case("gate_gradient", m, (n,), k, FP16, activation="gelu", gate_half=0)
    yield case("linears", m, (2 * n, n, n + 8), k, biases="02")
    yield case("rotary", m, (2 * n, n, n), k, biases="012", head_size=min(n, 64))
    yield case("rotary", m, (n, n), k, norm=True, head_size=min(n, 128), head_norms=True)
    yield case("rotary", m, (3 * n, 3 * n, n), k, head_size=min(3 * n // 4, 96))
    head = min(n, 128)
    partial = {"head_size": head, "unrotated": head // 4}
    yield case("rotary", m, (2 * n, n, n), k, head_norms=True, **partial)
    yield case("rotary", m, (2 * n, n), k, biases="01", interleaved=True, **partial)
    yield case("rotary", m, (n, n, n), k, head_size=head, interleaved=True, head_norms=True)
    yield case("logits", m, (3 * n + 8,), k, biases="0")
    yield case("logits", m, (n + 8,), k, cap=1.5)
    gemma = {"norm": True, "head_norms": True, "norm_adds_one": True}
    yield case("rotary", m, (n, n, n), k, head_size=min(n, 256), **gemma)
    yield case("gate", m % 32, (n, n), k, norm=True, activation="silu")
    yield case("linears", 1, (n, n), k, biases="1", norm=True)
    yield case("linears", m % 32, (n,), k, FP16, norm=True)


def test_the_leader_of_each_family():
    check_configs([(forced(given), checker(given)) for given in cases(37, 32, 136)])


@pytest.mark.oldest_only
def test_the_hopper_kernels_rotary_embeddings_and_gates():
    for given in cases(70, 128, 136):
        given = {name: t.half() if torch.is_tensor(t) else t for name, t in given.items()}
        if given["kind"] in ("rotary", "gate_with_sums") and given["norm"] is None:
            assert check_sample(simulated(FusedCall.of("_fused", given)), checker(given), each=1)


def test_ragged_sizes_and_weights_that_lie_differently():
    odd = [
        case("gate", 5, (13, 13), 70, FP32, "nt", "0", norm=True),
        case("gate_with_slopes", 19, (7, 7), 3, FP32, activation="silu"),
        case("gate_gradient", 1, (21,), 33, FP32, activation="relu", gate_half=1),
        case("linears", 3, (16, 16, 5), 19, FP32, "tnt", "12"),
        case("logits", 2, (1,), 9, FP32),
    ]
    check_configs([(forced(given), checker(given)) for given in odd])


@pytest.mark.parametrize("kind", ["gate", "linears"])
def test_slices_of_k_share_the_norm(kind):
    given = case(kind, 3, (16, 16), 1100, norm=True)
    call = forced(given)
    sliced = [c for c in call.configs if c.family.name == "split_k" and not c.pack_a]
    for config in (sliced[0], sliced[-1]):
        checker(given)(call.run(config))


@pytest.mark.oldest_only
def test_the_unfused_forms():
    for given in cases(37, 32, 136):
        call = forced(given).call
        for candidate in (vendor.UNFUSED, vendor.EAGER):
            results = call.torch_route(call.task(DEVICE), candidate)(*call.values)
            checker(given, roundings=2)(results if isinstance(results, tuple) else [results])


def test_statistics_of_rows_that_are_masked_huge_or_nan():
    given = case("logits", 3, (300,), 16, FP32, biases="0")
    given["bias0"][:280] = -torch.inf
    given["x"][1] *= 1e4
    given["x"][2, 0] = torch.nan
    call = forced(given)
    for config in call.leaders:
        logits, largest, total = call.run(config)
        expected = logits.logsumexp(1, keepdim=True)
        torch.testing.assert_close(largest + total.log(), expected, equal_nan=True)


def test_a_norm_does_not_overflow_fp16():
    given = case("linears", 2, (16,), 256, FP16, norm=True)
    given["x"][0, 0], given["norm"][0] = 6e4, 2
    check_configs([(forced(given), checker(given))])


def test_the_tuners_check_notices_one_wrong_value_in_any_output():
    for given in cases(37, 32, 136):
        task = forced(given).task
        harness = task.harness(WHERE)
        results = harness.bind(vendor.EAGER)()
        results = results if isinstance(results, tuple) else (results,)
        assert task.find_fault(harness.values, results) is None
        for result in results:
            kept = result[-1, -1].clone()
            result[-1, -1] += 1 + kept.abs()
            assert task.find_fault(harness.values, results)
            result[-1, -1] = kept


def test_a_stored_problem_opens_unless_an_operand_is_missing():
    for given in cases(37, 32, 136):
        problem = forced(given).task.problem
        key = problem.key()
        assert Fused.from_key(key) == problem
        needed = {"gate", "up", "cos", "sin", *["b1"] * (given["kind"] != "linears")}
        for name in needed & key.keys():
            with pytest.raises(ValueError):
                Fused.from_key({field: key[field] for field in key.keys() - {name}})


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


X, WEIGHT, KEPT = meta(4096, 2048), meta(4096, 2048), meta(4096, 4096)
LARGE = {
    "gate_with_sums": {"x": X, "b0": WEIGHT, "b1": WEIGHT, "activation": "silu"},
    "gate_gradient": {"x": X, "b0": WEIGHT, "gate": KEPT, "up": KEPT, "activation": "silu"},
    "logits": {"x": X, "b0": WEIGHT},
    "rotary": {
        "x": X,
        "b0": WEIGHT,
        "b1": WEIGHT[:512],
        "cos": meta(4096, 64),
        "sin": meta(4096, 64),
        "unrotated": 64,
        "interleaved": True,
    },
    "linears": {"x": X, "b0": WEIGHT, "b1": WEIGHT[:512], "b2": WEIGHT[:512]},
    "gate": {"x": X[:4], "b0": WEIGHT, "b1": WEIGHT, "norm": meta(2048), "activation": "silu"},
}


@pytest.mark.parametrize(("card", "kinds"), [("h100", [*LARGE]), ("a100", ["gate"])])
def test_the_first_picks_compile_and_do_not_spill(card, kinds):
    calls = [forced(LARGE[kind] | {"kind": kind}, DEVICES[card]) for kind in kinds]
    for jobs in [call.start_compiling(call.leaders[:1])[0] for call in calls]:
        assert not any(b.resources.spill_bytes for b in wait_for_binaries(jobs, DEVICES[card]))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2309, 1536, 1096), (133, 768, 4096)], ids=str)
def test_a_sample_of_each_familys_configs(sizes):
    calls = []
    for given in cases(*sizes):
        call, families = forced(given), {}
        for config in random.Random(0).sample(call.configs, len(call.configs)):
            families.setdefault((config.family, config.pack_b), []).append(config)
        call.configs = [*call.leaders, *(c for some in families.values() for c in some[:1])]
        calls.append((call, checker(given)))
    check_configs(calls, every=True)
