"""A table may hold the times of someone else's plain GEMM."""

from tilewright._core import sheets
from tilewright._core.errors import ArgumentError, naming
from tilewright._core.search.search import Trials
from tilewright._core.trial import Trial
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import POINTER

SIZES = ("M", "N", "K")
KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")
TIME = "time_us"
REQUIRED = (*SIZES, *KNOBS, TIME)
OTHER_KERNELS = ("splitk", "tma", "cublas")


def read_table(text: str) -> dict[tuple[int, ...], Trials]:
    """The trials go by M, N and K. A row with no time is a config that failed."""
    problems: dict[tuple[int, ...], Trials] = {}
    for number, row in sheets.rows(text, (*REQUIRED, "kernel"), REQUIRED):
        kernel = row.get("kernel", "pointer").lower()
        if kernel in OTHER_KERNELS or row.get(sheets.column(TIME)) == "":
            continue
        with naming(f"row {number}"):
            if kernel != "pointer":
                known = ", ".join(("pointer", *OTHER_KERNELS))
                raise ArgumentError(f"kernel must be one of {known}, not {kernel[:40]!r}")
            sizes, knobs = ([sheets.size(name, row) for name in part] for part in (SIZES, KNOBS))
            time_us = sheets.quantity(TIME, row)
        trial = Trial(Config(POINTER, *knobs).candidate(), samples_us=(time_us,))
        problems.setdefault(tuple(sizes), {})[trial.candidate] = trial
    return problems
