"""The search is replayed on vLLM 0.36's kernel for Mixtral-8x7B on two ranks, swept on an H200."""

import csv
import gzip
from collections import defaultdict
from statistics import geometric_mean

import pytest
from helpers import FIXTURES

from tilewright._bench.moe import MODELS
from tilewright._core.device import named
from tilewright._core.search.neighbour_guide import Limits, NeighbourGuide, PastSearch
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.replay import ReplayBench
from tilewright._core.search.search import FINALS, search, working
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._engines import space
from tilewright._engines.experts import MAX_TRIALS
from tilewright._engines.model import experts_of
from tilewright._engines.tuning import LEADERS

DOCUMENT, TP = MODELS["Mixtral-8x7B"]
EXPERTS, SMEM_BYTES = experts_of(DOCUMENT, "vllm", TP), named("h200").smem_bytes


def candidate(config):
    return Candidate("triton", "config", tuple((knob, int(config[knob])) for knob in space.KNOBS))


@pytest.fixture(scope="module")
def sweeps():
    found = defaultdict(dict)
    with gzip.open(FIXTURES / "sweeps" / "h200_vllm_mixtral_tp2.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            samples_us = (float(row["time_us"]),) if row["time_us"] else ()
            trial = Trial(candidate(row), Status(row["status"]), samples_us=samples_us)
            found[int(row["tokens"])][trial.candidate] = trial
    return found


def ranked(configs, sweep, limits):
    """The first config seeds the search, as it does in `tune`."""
    order, trials = [*dict.fromkeys(map(candidate, configs))], {}
    bench = ReplayBench(sweep, [Estimate(c, 0) for c in order])
    guide = NeighbourGuide(order, [PastSearch(0.0, order[0], {})], limits)
    best = search(guide, bench, FINALS["default"], trials).candidate
    return sorted(working(order, trials), key=lambda c: (c != best, trials[c].time_us))


@pytest.mark.parametrize("start", [(16, 32, 64, 4, 3), (64, 64, 64, 4, 3)])
def test_with_no_shipped_config_or_neighbour_the_picks_are_near_the_best(sweeps, start):
    shares = []
    for tokens, sweep in sweeps.items():
        first, *_ = groups = space.groups(EXPERTS, tokens)
        tiles = space.promising_tiles(EXPERTS, tokens, SMEM_BYTES)
        tiles.insert(0, dict(zip(tiles[0], start, strict=True)))
        limits = Limits(MAX_TRIALS["default"])
        leaders = ranked([space.grouped(tile, first) for tile in tiles], sweep, limits)[:LEADERS]
        finalists = [space.grouped(dict(c.params), group) for c in leaders for group in groups]
        best_us = min(sweep[c].time_us for c in working(sweep, sweep))
        shares.append(best_us / sweep[ranked(finalists, sweep, Limits())[0]].time_us)
    assert len(shares) == 3 and geometric_mean(shares) >= 0.98


def test_the_sweep_has_every_config_that_fits(sweeps):
    fitting = set(map(candidate, space.fitting_space(EXPERTS, SMEM_BYTES)))
    assert all(sweep.keys() == fitting for sweep in sweeps.values())
