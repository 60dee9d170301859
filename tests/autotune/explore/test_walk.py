"""The walk's moves, and where they lead on recorded times."""

import triton

from tilewright._autotune.explore.space import ExploredSpace
from tilewright._core.launch import Resources
from tilewright._core.trial import Trial
from tilewright._tuner.options import Options
from tilewright._tuner.tunable import SearchStart

EVERY_OPTION = ("num_warps", "num_stages", "maxnreg", "ptx_options")


def space_from(config, **fields):
    options = {"tiles": list(config.kwargs), "launch_options": EVERY_OPTION, "smem_bytes": 232_448}
    return ExploredSpace([config], [config], Options(), **options | fields)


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


def test_a_kernel_at_the_cards_limit_or_too_short_to_gain_is_left_alone():
    assert not first_moves(floor_us=90) and not first_moves(time_us=4)
    assert first_moves(floor_us=40) and first_moves(floor_us=5000)
