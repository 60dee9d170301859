"""`tilewright.perf_model`, as its users call it."""

import copy
import csv
import gzip
import math
from collections import Counter, defaultdict
from statistics import geometric_mean

import pytest
import torch
import triton
import triton.language as tl
from helpers import FIXTURES, WHERE, assert_right, exact, operands

import tilewright
from tilewright import ArgumentError
from tilewright.perf_model import early_config_prune, estimate_matmul_time, matmul_configs

BLOCKS = ("BLOCK_M", "BLOCK_N", "BLOCK_K")


def recorded(card):
    path = FIXTURES / "sweeps" / f"{card}_plain_gemm.csv.gz"
    shapes = defaultdict(list)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            if row.pop("kernel") == "pointer":
                row = {name: float(v) if "." in v else int(v) for name, v in row.items()}
                shapes[row["M"], row["N"], row["K"]].append(row)
    return shapes


def arguments(m, n, k, dtype=torch.bfloat16):
    a, weight, c = (torch.empty(s, dtype=dtype, device="meta") for s in ((m, k), (n, k), (m, n)))
    return {"A": a, "B": weight.T, "C": c, "M": m, "N": n, "K": k}


def as_config(row):
    return triton.Config({b: row[b] for b in BLOCKS}, row["num_warps"], row["num_stages"])


def estimate(sizes=(4096, 4096, 4096), **changes):
    tile = dict(zip(BLOCKS, (128, 128, 64), strict=True), num_warps=4, num_stages=3, device="h100")
    return estimate_matmul_time(**arguments(*sizes) | tile | changes)


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_it_picks_close_to_the_best_recorded_config(card):
    first_picks, best_of_8, errors = [], [], []
    for sizes, rows in recorded(card).items():
        given = arguments(*sizes) | {"device": card}
        times_ms = [estimate_matmul_time(**given, **as_config(row).all_kwargs()) for row in rows]
        ranked = sorted(
            zip(times_ms, (row["time_us"] for row in rows), strict=True), key=lambda p: p[0]
        )
        best_us = min(time_us for _, time_us in ranked)
        first_picks.append(best_us / ranked[0][1])
        best_of_8.append(best_us / min(time_us for _, time_us in ranked[:8]))
        errors.append(abs(1e3 * ranked[0][0] / ranked[0][1] - 1))
    assert geometric_mean(first_picks) >= 0.96 and geometric_mean(best_of_8) >= 0.99
    assert max(errors) < 0.3


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_pruning_keeps_a_near_best_config_and_leaves_its_input_alone(card):
    speeds = []
    for sizes, rows in recorded(card).items():
        configs = [as_config(row) for row in rows]
        before = copy.deepcopy(configs)
        kept = early_config_prune(configs, arguments(*sizes), device=card)
        assert configs == before and kept == [c for c in configs if c in kept]
        assert max(Counter((*c.kwargs.values(), c.num_warps) for c in kept).values()) == 2
        times_us = {c: row["time_us"] for c, row in zip(configs, rows, strict=True)}
        speeds.append(min(times_us.values()) / min(map(times_us.get, kept)))
    assert geometric_mean(speeds) >= 0.99


def test_what_fits_is_what_the_compiler_says_fits():
    """Every recorded config ran; one more stage than shared memory holds must not."""
    for row in recorded("h100")[4096, 4096, 4096]:
        knobs = as_config(row).all_kwargs()
        assert estimate(**knobs) < math.inf
        stage_bytes = 2 * row["BLOCK_K"] * (row["BLOCK_M"] + row["BLOCK_N"])
        if row["num_stages"] > 2 and row["shared"] % stage_bytes == 0:
            room = (227 * 1024 - row["shared"]) // stage_bytes
            assert estimate(**knobs | {"num_stages": row["num_stages"] + room + 1}) == math.inf


def test_pruning_never_empties_and_passes_on_what_it_does_not_know():
    huge = [triton.Config(dict.fromkeys(BLOCKS, 256), num_stages=s) for s in (5, 4)]
    other = triton.Config({"BLOCK": 128})
    assert early_config_prune(huge, arguments(512, 512, 512), device="t4") == huge[1:]
    assert early_config_prune([*huge, other], arguments(512, 512, 512)) == [other]
    assert early_config_prune([], {}) == []


def test_pruning_goes_by_the_type_and_the_card():
    configs = [triton.Config(dict(zip(BLOCKS, (128, 128, k), strict=True))) for k in (32, 64, 128)]

    def depths(dtype, device):
        x = torch.empty(4, 4, dtype=dtype)  # no sizes, and not the usual names
        named = {"offsets": torch.arange(4), "x_ptr": x, "M": torch.empty(4)}
        return [c.kwargs["BLOCK_K"] for c in early_config_prune(configs, {}, device, **named)]

    assert depths(torch.float16, "h100") == [32, 64, 128]
    assert depths(torch.float32, "h100") == depths(torch.float16, "4090") == [32, 64]


def test_other_spellings_mean_the_same():
    a, b, c, m, n, k = arguments(4096, 4096, 4096).values()
    assert estimate() == estimate_matmul_time(4, 3, a, b, c, m, n, k, 128, 128, 64, device="H100")
    sizes = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8}
    named = {"a_ptr": a, "b_ptr": b, "c_ptr": c, "M": m, "N": n, "K": k, "stride_am": k}
    assert estimate() == estimate_matmul_time(4, 3, device="h100", **named, **sizes)
    sample_inputs = dict.fromkeys("ABC", torch.empty(2, 2, dtype=torch.float16))
    for sizes in ((4096, 4096, 4096), (2, 4096, 4096)):
        assert estimate(sizes) == estimate(sizes, **sample_inputs)


def test_types_strides_and_split_k_count(capsys):
    eight_bit = arguments(4096, 4096, 4096, torch.float8_e4m3fn)
    assert estimate(**eight_bit, BLOCK_K=128) < 0.7 * estimate()
    assert estimate((4096, 4096, 4095)) > 2 * estimate()
    assert estimate((128, 128, 65536), SPLIT_K=32) < estimate((128, 128, 65536)) / 4
    assert not capsys.readouterr().out
    estimate(debug=True)
    assert "compute" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"BLOCK_M": None}, "BLOCK_M"),
        ({"num_warps": -4}, "num_warps"),
        ({"K": 2.5}, "K must"),
        ({"device": "voodoo"}, "voodoo"),
        (dict.fromkeys("ABC"), "A must"),
        ({"A": torch.empty(1, dtype=torch.complex64)}, "complex64"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises(ArgumentError, match=cause):
        estimate(**change)


@pytest.mark.parametrize("card", ["t4", "a100", "h100", "mi300x"])
@pytest.mark.parametrize("sizes", [(1, 40, 8), (100, 4096, 4096), (8192, 8192, 512)])
def test_offered_configs_suit_the_problem_and_come_best_first(card, sizes):
    configs = matmul_configs(*sizes, torch.float16, card)
    given = arguments(*sizes) | {"device": card}
    times_ms = [estimate_matmul_time(**given, **c.all_kwargs()) for c in configs]
    assert times_ms == sorted(times_ms) and times_ms[-1] < math.inf
    assert len(set(configs)) == len(configs)
    for config in configs:
        assert all(
            16 <= config.kwargs[b] < max(2 * s, 17) for b, s in zip(BLOCKS, sizes, strict=True)
        )
    assert matmul_configs(*sizes, "fp16", card, limit=3) == configs[:3]
    assert matmul_configs(*sizes, tl.float16, card, effort="quick") == configs[:8]
    assert set(configs) <= set(matmul_configs(*sizes, torch.float16, card, effort="exhaustive"))


def test_scale_and_exclude():
    def tiles(**options):
        configs = matmul_configs(4096, 4096, 4096, torch.bfloat16, "h100", **options)
        return {tuple(c.kwargs.values()) for c in configs}

    assert tiles(scale=0.5) == {tuple(max(size // 2, 16) for size in tile) for tile in tiles()}
    assert tiles(exclude=lambda m, n, k: m > n) == {t for t in tiles() if t[0] <= t[1]}
    for bad in ({"scale": 0}, {"effort": "most"}, {"limit": -1}, {"exclude": 3}):
        with pytest.raises(ArgumentError, match=next(iter(bad))):
            tiles(**bad)


@pytest.mark.parametrize("autotune", [triton.autotune, tilewright.autotune])
def test_it_prunes_a_real_kernel(autotune):
    timed = []

    def do_bench(call, quantiles):
        timed.append(call())
        return [1.0] * 3

    pruners = {"early_config_prune": early_config_prune, "perf_model": estimate_matmul_time}

    @autotune(
        matmul_configs(64, 64, 64, torch.float16), ["M"], pruners | {"top_k": 2}, do_bench=do_bench
    )
    @triton.jit
    def product(
        x,
        y,
        out,
        M,
        N,
        K: tl.constexpr,
        BLOCK_M: tl.constexpr,
        BLOCK_N: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ):
        rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        ks = tl.arange(0, K)
        tile = tl.dot(tl.load(x + rows * K + ks[None, :]), tl.load(y + cols * K + ks[:, None]))
        tl.store(out + rows * N + cols, tile)

    a, b = operands(64, 64, 64)
    out = torch.empty(64, 64, dtype=torch.float16, device=WHERE)
    product[lambda c: (64 // c["BLOCK_M"], 64 // c["BLOCK_N"])](a, b, out, 64, 64, K=64)
    assert len(timed) == 2
    assert_right(out, exact(a, b))
