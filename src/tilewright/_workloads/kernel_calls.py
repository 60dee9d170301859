"""Tunes someone's kernel from a recorded call."""

from functools import cache
from typing import Any

import torch

from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import current_state
from tilewright._autotune.install import install
from tilewright._autotune.locations import find
from tilewright._autotune.recorded_call import Reader
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError, NotTunedError
from tilewright._core.store.entry import candidate_to_json
from tilewright._core.trial import config_name
from tilewright._gpu.capacity import check_memory
from tilewright._gpu.scratch import allocate_scratch_on
from tilewright._tuner.policy import resolve

ZEROS = "its integer tensors held zeros; if they steer it, tune it in its program instead"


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
    tuner, reader = find(recorded["location"]), Reader(recorded, where)
    args, keywords = reader.arguments()
    call = Call(tuner, tuple(args), {"grid": reader.grid(tuner), "warmup": False} | keywords)
    tunable = current_state(tuner).tunable(call)
    if tunable.private_store:
        raise ArgumentError("its results do not persist; see cache_results")
    tunable.needs_search = len(tunable.space.configs) > 1
    choice = resolve(tunable)
    return {
        "choice": candidate_to_json(choice.candidate),
        "summary": config_name(choice.candidate),
        "source": choice.source,
        "time_us": None if choice.source == "predicted" else choice.time_us,
        **({"note": ZEROS} if reader.has_zeroed_integers else {}),
    }


@cache
def _prepare(where: torch.device) -> None:
    """Set the process up as the recorded program had it."""
    install()
    allocate_scratch_on(where)
