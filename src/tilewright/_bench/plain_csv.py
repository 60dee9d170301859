"""Reads times of someone else's plain GEMM from a table."""

import csv
from collections.abc import Sequence

from tilewright._core.search import Trials
from tilewright._core.trial import Trial
from tilewright.ops._matmul.config import Config

SIZES = ("M", "N", "K")
KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
TIME = "time_us"
OTHER_KERNELS = ("splitk", "tma", "cublas")


def read_table(lines: Sequence[str]) -> dict[tuple[int, ...], Trials]:
    """By M, N and K. A row with no time is a config that failed. Raises ValueError."""
    header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    names = [name.strip().lower() for name in header]
    if missing := [name for name in (*SIZES, *KNOBS, TIME) if name.lower() not in names]:
        raise ValueError(f"its first line is neither a record nor a header with {missing[0]}")
    problems: dict[tuple[int, ...], Trials] = {}
    for number, values in enumerate(rows, start=2):
        row = dict(zip(names, map(str.strip, values), strict=False))
        kernel = row.get("kernel", "pointer").lower()
        if kernel in OTHER_KERNELS or not row.get(TIME, True):
            continue
        try:
            if kernel != "pointer":
                raise ValueError(f"{kernel!r} is none of pointer, {', '.join(OTHER_KERNELS)}")
            sizes, knobs = ([int(row[name.lower()]) for name in part] for part in (SIZES, KNOBS))
            trial = Trial(Config("pointer", *knobs).candidate(), samples_us=(float(row[TIME]),))
        except (KeyError, ValueError) as error:
            raise ValueError(f"row {number} is short or wrong: {error}") from None
        problems.setdefault(tuple(sizes), {})[trial.candidate] = trial
    return problems
