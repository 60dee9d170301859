"""Tunes someone's kernel from a recorded call, and explores it if the program did."""

from functools import cache
from typing import Any

import torch
from triton.runtime import Autotuner

from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import current_state
from tilewright._autotune.explore import bare
from tilewright._autotune.explore.explorer import Args, Explorer, Kwargs
from tilewright._autotune.install import install
from tilewright._autotune.locations import find
from tilewright._autotune.recorded_call import Reader
from tilewright._autotune.space import Config, candidate_of, knobs_of, split_launch_options
from tilewright._core.counts import COUNTS
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError, NotTunedError
from tilewright._core.store.entry import candidate_to_json
from tilewright._core.trial import Candidate, config_name
from tilewright._gpu.capacity import check_memory
from tilewright._gpu.scratch import allocate_scratch_on
from tilewright._tuner.policy import resolve

ZEROS = "its integer tensors held zeros; if they steer it, tune it in its program instead"
NOT_EXPLORED = "zeros in its integer tensors would check too little; explore it in its program"


def tune_kernel(
    recorded: dict[str, Any], device: Device, where: torch.device | None
) -> dict[str, Any]:
    """Tune it, and return its row. Raises ArgumentError if that cannot be done."""
    if "omitted" in recorded:
        raise ArgumentError(f"{recorded['omitted']}; tune it by running its program")
    if where is None:
        raise ArgumentError("no model predicts for this kernel, so it needs a GPU")
    try:
        return _tune(recorded, device, where)
    except (ArgumentError, NotTunedError):
        raise
    except (Exception, SystemExit) as error:  # it is someone else's code
        raise ArgumentError(f"{type(error).__name__}: {error}") from error


def _tune(recorded: dict[str, Any], device: Device, where: torch.device) -> dict[str, Any]:
    check_memory("it", 2 * sum(recorded["storage_bytes"]), device, where)
    _prepare(where)
    kernel, reader = find(recorded["location"]), Reader(recorded, where)
    if isinstance(kernel, Autotuner):
        return _tune_autotuned(kernel, reader, bool(recorded.get("explore")))
    explorer = bare.explorer_of(kernel)
    if explorer is None:
        raise ArgumentError("it has no autotuner, and cannot be explored here")
    args, keywords = reader.arguments()
    if reader.has_zeroed_integers:
        raise ArgumentError(NOT_EXPLORED)
    grid = reader.grid(explorer.tuner)
    return _explore(explorer, bare.DEFAULTS, grid, tuple(args), keywords, {"source": "skipped"})


def _tune_autotuned(tuner: Any, reader: Reader, explores: bool) -> dict[str, Any]:
    args, keywords = reader.arguments()
    grid = reader.grid(tuner)
    # In an explored call, launch options are the start of the walk, and no part of the list's.
    others = split_launch_options(keywords)[1] if explores else keywords
    row, winner = _tune_list(Call(tuner, tuple(args), {"grid": grid, "warmup": False} | others))
    if reader.has_zeroed_integers:
        return row | {"note": ZEROS}
    if not explores:
        return row
    return _explore(current_state(tuner).explorer, winner, grid, tuple(args), keywords, row)


def _explore(
    explorer: Explorer, start: Config, grid: Any, args: Args, keywords: Kwargs, row: dict[str, Any]
) -> dict[str, Any]:
    """Explore from `start`, and give the row that takes the place of its own."""
    searches = COUNTS.searches
    pick = explorer.pick(start, grid, args, keywords)
    if not pick.row.before_us:  # which was neither stored nor timed
        return row | {"note": f"explored {pick.row.text or 'nothing'}"}
    has_searched = row["source"] == "measured" or COUNTS.searches > searches
    source = "measured" if has_searched else "stored"
    return _row(candidate_of(knobs_of(pick.config)), source, pick.row.after_us)


def _tune_list(call: Call) -> tuple[dict[str, Any], Config]:
    """Choose among the author's configs, and give the row and the winner."""
    tunable = current_state(call.tuner).tunable(call)
    if tunable.private_store:
        raise ArgumentError("its results do not persist; see cache_results")
    tunable.needs_search = len(tunable.space.configs) > 1
    choice = resolve(tunable)
    time_us = None if choice.source == "predicted" else choice.time_us
    return _row(choice.candidate, choice.source, time_us), tunable.space.config(choice.candidate)


def _row(winner: Candidate, source: str, time_us: float | None) -> dict[str, Any]:
    named = {"choice": candidate_to_json(winner), "summary": config_name(winner)}
    return named | {"source": source, "time_us": time_us}


@cache
def _prepare(where: torch.device) -> None:
    """Set the process up as the recorded program had it."""
    install()
    allocate_scratch_on(where)
