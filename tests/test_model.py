"""The model and the shortlist, against times recorded on an H200.

The model was fitted to these times, so this guards against regressions and says nothing of other
problems. Slow configs were timed once (see `samples`), and the slowest left out.
"""

import csv
import gzip
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

from helpers import dense_problem

from tilewright._core.device import DEVICES
from tilewright._core.model_guide import BUDGETS, shortlist
from tilewright.ops._matmul.config import Config
from tilewright.ops._matmul.task import MatmulTask

SWEEP = Path(__file__).parent / "fixtures" / "h200_bf16_nt_sweep.csv.gz"


def recorded_times():
    times_us = defaultdict(dict)
    with gzip.open(SWEEP, "rt") as file:
        for row in csv.DictReader(file):
            knobs = {name: int(row[name]) for name in Config._fields[1:] if name in row}
            shape = tuple(int(row[axis]) for axis in "MNK")
            times_us[shape][Config(row["family"], **knobs).candidate()] = float(row["time_us"])
    return times_us


def test_the_shortlist_holds_a_near_best_config():
    first_picks, shortlists, errors = [], [], []
    for shape, times_us in recorded_times().items():
        ranking = MatmulTask(dense_problem(*shape), DEVICES["h200"]).rank(("triton",), "default")
        tried = [times_us[c] for c in shortlist(ranking, BUDGETS["default"]) if c in times_us]
        first = next(estimate for estimate in ranking if estimate.candidate in times_us)
        best_us = min(times_us.values())
        shortlists.append(best_us / min(tried))
        first_picks.append(best_us / times_us[first.candidate])
        errors.append(abs(first.time_us / times_us[first.candidate] - 1))
    assert geometric_mean(shortlists) >= 0.995 and min(shortlists) >= 0.95
    assert geometric_mean(first_picks) >= 0.97
    assert median(errors) <= 0.05
