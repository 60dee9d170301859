"""The model and its search, against recorded times. The manual says which were fitted."""

import math
import random
from dataclasses import replace
from statistics import geometric_mean, median

import numpy as np
import pytest
from helpers import FIXTURES, dense_problem

from tilewright._core.device import DEVICES
from tilewright._core.model.price import Price
from tilewright._core.model.traffic import Grid
from tilewright._core.model.work import resident_programs
from tilewright._core.search.space import Table
from tilewright._sweeps import files as sweep_files
from tilewright._sweeps.replay import replay
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import COOPERATIVE, POINTER, TMA
from tilewright.ops._gemm.work import describe_work
from tilewright.ops._matmul.space import space
from tilewright.ops._matmul.task import MatmulTask

RECORDINGS = FIXTURES / "sweeps"
H100 = DEVICES["h100"]


def price(config, *sizes, device=H100):
    work = describe_work(Table.of(Config, [config]).columns, dense_problem(*sizes), device)
    return Price(work, device, device.constants)


@pytest.mark.parametrize("name", ["h100_held_out", "h200_held_out", "h100_fit", "h200_fit"])
def test_replayed_picks_come_close_to_the_best(name):
    scores = [replay(sweep) for sweep in sweep_files.read(RECORDINGS / f"{name}.jsonl.gz")]
    first_picks = [score.first_pick_speed for score in scores]
    assert geometric_mean(first_picks) >= 0.96 and min(first_picks) >= 0.8
    assert geometric_mean(score.best_of_8_speed for score in scores) >= 0.994
    assert geometric_mean(score.search_speed for score in scores) >= 0.98
    assert median(score.median_error for score in scores) <= 0.1
    assert max(score.compiled for score in scores) <= 12


def test_the_recordings_stay_small():
    assert sum(path.stat().st_size for path in RECORDINGS.iterdir()) < 5e6


@pytest.mark.parametrize("card", DEVICES)
def test_every_prediction_is_finite_and_the_same_alone_as_in_a_space(card):
    rng, device = random.Random(card), DEVICES[card]
    for _ in range(20):
        sizes = [int(2 ** rng.uniform(0, rng.choice([14, 14, 21]))) for _ in range(3)]
        dtype, layout = rng.choice(["fp16", "fp32"]), rng.choice(["nt", "nn", "tn"])
        tf32 = dtype == "fp32" and device.has_tf32 and rng.random() < 0.5
        problem = dense_problem(*sizes, dtype, layout, rng.choice([1, 7]), tf32=tf32)
        task = MatmulTask(problem, device)
        with np.errstate(all="raise", under="ignore"):
            ranking = task.rank(("triton",), rng.choice(["default", "exhaustive"]))
        times_us = [estimate.time_us for estimate in ranking]
        assert times_us == sorted(times_us) and all(0 < t < math.inf for t in times_us)
        for estimate in rng.sample(list(ranking), min(2, len(ranking))):
            alone = Price(task.work([estimate.candidate]), device, device.constants)
            assert alone.time_us[0] == pytest.approx(estimate.time_us)
            assert 0 < alone.breakdowns()[0].fullness <= 1


def test_formulas_give_one_config_what_they_give_a_column():
    problem = dense_problem(200, 640, 18944)
    table = space(problem, H100, "default").table
    for formula in (Config.smem_bytes, Config.programs, Config.helpers):
        column = formula(table.columns, problem, H100).tolist()
        alone = [formula(config, problem, H100) for config in table.rows()]
        assert alone == column and {type(value) for value in alone} == {int}


def test_one_tile_past_a_wave_costs_a_wave():
    config = Config(COOPERATIVE, 128, 128, 64, 8, 6)
    full, over = (price(config, 128, 128 * tiles, 1024) for tiles in (132, 133))
    assert full.breakdowns()[0].fullness == 1
    assert over.breakdowns()[0].fullness == pytest.approx(133 / 264)
    assert over.breakdowns()[0].compute_us == pytest.approx(2 * full.breakdowns()[0].compute_us)


@pytest.mark.parametrize(
    ("config", "sizes", "bound"),
    [
        (Config(TMA, 128, 256, 64, 8, 4), (8192, 8192, 8192), "tensor cores"),
        (Config(POINTER, 16, 64, 256, 4, 5), (1, 8448, 8192), "DRAM"),
        (Config(POINTER, 64, 64, 32, 4, 2), (64, 64, 32768), "latency"),
        (Config(POINTER, 16, 16, 64, 1, 2), (16, 16, 64), "launch"),
    ],
)
def test_it_names_what_bounds_a_kernel(config, sizes, bound):
    assert price(config, *sizes).breakdowns()[0].bound == bound


def test_more_bandwidth_helps_only_where_it_bounds():
    faster = replace(H100, dram_bytes_per_us=2 * H100.dram_bytes_per_us)

    def gain(config, *sizes):
        return price(config, *sizes).time_us[0] / price(config, *sizes, device=faster).time_us[0]

    assert gain(Config(POINTER, 16, 64, 256, 4, 5), 1, 16896, 16384) > 1.5
    assert gain(Config(TMA, 128, 256, 64, 8, 4), 4096, 4096, 4096) < 1.03


@pytest.mark.parametrize(
    ("warps", "smem_bytes", "registers", "programs"),
    [(4, 98304, 190, 2), (4, 131072, 190, 1), (8, 16384, 97, 2), (8, 1024, 24, 8)],
)
def test_occupancy_is_the_hardwares(warps, smem_bytes, registers, programs):
    assert resident_programs(warps, smem_bytes, registers, H100) == programs


@pytest.mark.parametrize(("rows", "cols", "group_m"), [(48, 66, 4), (48, 66, 12), (264, 4, 1)])
def test_traffic_matches_a_walk_of_the_tiles(rows, cols, group_m):
    walk = [
        (t + r, c) for t in range(0, rows, group_m) for c in range(cols) for r in range(group_m)
    ]
    waves = [walk[first : first + 132] for first in range(0, len(walk), 132)]
    read = sum(3 * len({r for r, _ in wave}) + 5 * len({c for _, c in wave}) for wave in waves)
    again, lost = Grid(rows, cols, group_m, row_bytes=3, col_bytes=5).read_again(132, H100)
    assert again == pytest.approx(read - 3 * rows - 5 * cols) and lost < 1


def test_only_measured_cards_claim_to_be_fitted():
    fitted = {name for name, device in DEVICES.items() if "fitted" in device.constants.origin}
    assert fitted == {"h100", "h200"}
    assert all("data sheet" in DEVICES[name].constants.origin for name in DEVICES.keys() - fitted)
