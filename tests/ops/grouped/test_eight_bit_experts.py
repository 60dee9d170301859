"""`grouped_mm` on fp8 and int8, against fp64."""

import math
from itertools import accumulate

import pytest
import torch
from every_config import Forced, check_configs, rounded_once
from helpers import WHERE

import tilewright
from tilewright import ArgumentError, ops
from tilewright._core.device import DEVICES
from tilewright._gpu.program import wait_for_binaries

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
SIZES, SPARE, N, K = [5, 0, 70], 3, 136, 200
M, G = sum(SIZES) + SPARE, len(SIZES)
SCALES = ("none", "tensor", "row", "saved", "block")


def case(dtype, kind, sizes=SIZES, n=N, k=K):
    """The values are small integers, so that no sum is rounded. Spare rows have NaN for scales."""
    m, g, depth = sum(sizes) + SPARE, len(sizes), math.ceil(k / 128)
    shapes = {
        "none": (None, None),
        "tensor": ((), (g,)),
        "row": ((m, 1), (g, 1, n)),
        "saved": ((m,), (g, n, 1)),
        "block": ((m, depth), (g, depth, math.ceil(n / 128))),
    }[kind]
    a, b = (torch.randint(-4, 4, s, device=WHERE).to(dtype) for s in ((m, k), (g, n, k)))
    of_a, of_b = (s if s is None else torch.rand(s, device=WHERE) for s in shapes)
    left, right = a.double(), b.mT.double()
    if kind == "block":
        left = left * of_a.repeat_interleave(128, 1)[:, :k]
        right = right * of_b.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :k, :n]
    elif kind != "none":
        left, right = left * of_a.view(-1, 1), right * of_b.view(g, 1, -1)
    parts = [x @ w for x, w in zip(left[:-SPARE].split(sizes), right, strict=True)]
    if of_a is not None and of_a.dim():
        of_a[-SPARE:] = math.nan
    offs = torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=WHERE)
    expected = torch.cat([*parts, left.new_zeros(SPARE, n)])
    return (a, b.mT, offs), {"scale_a": of_a, "scale_b": of_b}, expected


KINDS = [(FP8, kind) for kind in SCALES] + [(torch.int8, "row"), (torch.int8, "tensor")]


@pytest.mark.parametrize(("dtype", "kind"), KINDS)
def test_each_kind_of_scale(dtype, kind):
    args, scales, expected = case(dtype, kind)
    forced = Forced.of(ops.grouped_mm, *args, **scales, out_dtype=torch.float32)
    check_configs([(forced, rounded_once(expected, torch.float32))], every=WHERE.type == "cuda")
    with tilewright.settings(backends="torch"), torch.autocast(WHERE.type):
        found = ops.grouped_mm(*args, **scales)
    assert found.dtype is BF16
    rounded_once(expected, BF16)(found)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(("dtype", "kind"), [(FP8, "block"), (FP8, "row"), (torch.int8, "row")])
def test_every_config_over_several_waves(dtype, kind):
    args, scales, expected = case(dtype, kind, [700, 0, 1, 129, 2100, 64], n=2824, k=656)
    forced = Forced.of(ops.grouped_mm, *args, **scales)
    assert any(config.family.kernel == "hopper" for config in forced.configs)
    check_configs([(forced, rounded_once(expected, BF16))], every=True)


@pytest.mark.parametrize(("dtype", "kind"), [(FP8, "block"), (torch.int8, "none")])
def test_a_search_finds_no_fault_and_a_graph_holds_the_call(dtype, kind, caplog, new_compiler):
    args, scales, expected = case(dtype, kind)
    compiled = torch.compile(ops.grouped_mm, backend="aot_eager", fullgraph=True)
    with tilewright.settings(effort="quick"):
        found = compiled(*args, **scales)
    assert found.dtype is (BF16 if dtype is FP8 else torch.int32) and "rejected" not in caplog.text
    rounded_once(expected, BF16 if dtype is FP8 else torch.float64)(found)


@pytest.mark.parametrize(("dtype", "kind"), [(FP8, "block"), (FP8, "row"), (torch.int8, "row")])
def test_it_compiles_for_an_h100(dtype, kind):
    """The widest Hopper tile fills the registers with its two sums."""
    args, scales, _ = case(dtype, kind, n=256, k=256)
    forced = Forced.of(ops.grouped_mm, *args, **scales, device=DEVICES["h100"])
    specialised = (config for config in forced.configs if config.family.kernel == "hopper")
    widest = max(specialised, key=lambda config: (config.block_n, config.block_m))
    for job in forced.start_compiling([*forced.leaders, widest]):
        assert not wait_for_binaries(job, DEVICES["h100"])[-1].resources.spill_bytes


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("scale_a", lambda a, b: {"scale_a": torch.ones(M, 2, device=WHERE)}),
        ("scale_b", lambda a, b: {"scale_b": torch.ones(N, device=WHERE)}),
        ("scale_a", lambda a, b: {"a": a.half(), "b": b.half()}),
        ("b", lambda a, b: {"a": a.half()}),
        ("b", lambda a, b: {"b": b[0]}),
        ("out_dtype", lambda a, b: {"out_dtype": torch.int32}),
    ],
)
def test_an_error_names_what_is_wrong(named, change):
    (a, b, offs), scales, _ = case(FP8, "row")
    with pytest.raises(ArgumentError, match=f"grouped_mm: `{named}`"):
        ops.grouped_mm(**{"a": a, "b": b, "offs": offs} | scales | change(a, b))
