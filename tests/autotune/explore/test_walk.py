"""The walk's moves, and where they lead on recorded times."""

import csv
import gzip
from collections import defaultdict
from statistics import fmean, geometric_mean

import pytest
import triton
from helpers import TESTS

from tilewright._autotune.explore.space import ExploredSpace
from tilewright._core.launch import Resources
from tilewright._core.search.stragglers import Evidence
from tilewright._core.trial import Status, Trial
from tilewright._tuner.options import Options
from tilewright._tuner.tunable import SearchStart

KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps")
EVERY_OPTION = ("num_warps", "num_stages", "maxnreg", "ptx_options")


def space_from(config, is_authors=True, **fields):
    options = {"tiles": list(config.kwargs), "launch_options": EVERY_OPTION, "smem_bytes": 232_448}
    return ExploredSpace([config], [config], Options(explore=is_authors), **options | fields)


def first_moves(time_us=100, used=None, **fields):
    space = space_from(triton.Config({"BLOCK": 64}), **fields)
    guide = space.guide(SearchStart("default", []))
    assert guide.propose({}) == [space.start]
    trials = {space.start: Trial(space.start, samples_us=(time_us,), resources=used)}
    return [space.changes(candidate) for candidate in guide.propose(trials)]


def test_register_limits_are_those_that_fit_another_program():
    # 128 threads of 168 registers fit three times in 65,536.
    limits = [
        move["maxnreg"] for move in first_moves(used=Resources(0, 168, 0)) if "maxnreg" in move
    ]
    assert limits == [128, 96, 80]
    assert not any("maxnreg" in move for move in first_moves(used=Resources(100_000, 168, 0)))


def test_a_kernel_that_spills_gets_a_larger_tile_only_with_more_warps():
    moves = first_moves(used=Resources(0, 255, 400))
    assert {"BLOCK": 128, "num_warps": 8} in moves
    assert {"BLOCK": 128} not in moves and {"num_warps": 2} not in moves


def test_a_kernel_that_fills_its_registers_does_not_get_a_quarter_of_the_warps():
    assert {"num_warps": 1} in first_moves(used=Resources(0, 128, 0), is_authors=False)
    moves = first_moves(used=Resources(0, 255, 0), is_authors=False)
    assert {"num_warps": 2} in moves and {"num_warps": 1} not in moves


def test_an_authors_walk_only_halves_the_warps():
    moves = first_moves(used=Resources(0, 128, 0))
    assert {"num_warps": 2} in moves and {"num_warps": 1} not in moves


def test_all_tiles_grow_at_once_while_shared_memory_has_room():
    space = space_from(triton.Config({"M": 32, "N": 32}, num_stages=1))
    for smem_bytes, has_room in ((50_000, True), (100_000, False)):
        moves = map(space.changes, space.neighbours(space.start, Resources(smem_bytes, 64, 0)))
        assert ({"M": 64, "N": 64, "num_stages": 3} in moves) == has_room


def test_a_kernel_at_the_cards_limit_or_too_short_to_gain_is_left_alone():
    assert not first_moves(floor_us=90) and not first_moves(time_us=4)
    assert first_moves(floor_us=40) and first_moves(floor_us=5000)


def test_a_detour_starts_from_another_shape_and_not_from_the_assemblers_options():
    space = space_from(triton.Config({"BLOCK": 64}))
    guide, used = space.guide(SearchStart("default", [])), Resources(0, 64, 0)
    trials = {space.start: Trial(space.start, samples_us=(100,), resources=used)}
    for candidate in guide.propose(trials):
        changes = space.changes(candidate)
        time_us = 100 if "ptx_options" in changes else 108 if changes == {"BLOCK": 128} else 200
        trials[candidate] = Trial(candidate, samples_us=(time_us,), resources=used)
    assert {"BLOCK": 256} in map(space.changes, guide.propose(trials))


def test_a_step_that_has_gained_much_does_not_wait_for_slow_compilations():
    space = space_from(triton.Config({"BLOCK": 64}))
    leader, slow = space.neighbours(space.start)[:2]
    trials = {leader: Trial(leader, samples_us=(100,), compile_s=1.0)}
    waits = [
        Evidence(trials, 255, origin_us).against(slow, compiling_s) is None
        for origin_us, compiling_s in ((200, 1.0), (200, 2.0), (105, 2.0))
    ]
    assert waits == [True, False, True]


def recorded_gemms():
    """Each problem's trials, by their knobs: 452 configs of a plain GEMM on an H100."""
    problems = defaultdict(dict)
    with gzip.open(TESTS / "fixtures/sweeps/h100_plain_gemm.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            if row["kernel"] == "pointer":
                used = Resources(int(row["shared"]), int(row["regs"]), 4 * int(row["spills"]))
                knobs = tuple(int(row[name]) for name in KNOBS)
                problems[row["M"], row["N"], row["K"]][knobs] = (float(row["time_us"]), used)
    return problems.values()


@pytest.mark.parametrize("start", [(64, 64, 32, 2, 4), (128, 128, 32, 2, 8), (16, 32, 32, 2, 4)])
def test_a_walk_ends_near_the_best_of_a_recorded_sweep(start):
    speeds, counts = [], []
    tiles, options = dict(zip(KNOBS[:3], start, strict=False)), KNOBS[3:]
    config = triton.Config(tiles, num_stages=start[3], num_warps=start[4])
    for sweep in recorded_gemms():
        guide = space_from(config, launch_options=options).guide(SearchStart("default", []))
        trials, times_us = {}, []
        while batch := guide.propose(trials):
            for candidate in batch:
                trials[candidate] = Trial(candidate, Status.TOO_BIG)  # unless it was swept
                if found := sweep.get(tuple(dict(candidate.params)[name] for name in KNOBS)):
                    times_us.append(found[0])
                    trials[candidate] = Trial(candidate, samples_us=found[:1], resources=found[1])
        speeds.append(min(time_us for time_us, _ in sweep.values()) / min(times_us))
        counts.append(len(times_us))
    assert geometric_mean(speeds) >= 0.98 and fmean(counts) < 452 / 4
