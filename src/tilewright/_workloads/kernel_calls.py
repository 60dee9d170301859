"""Someone's kernel is tuned from a recorded call."""

from functools import cache
from typing import Any

import torch

from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import current_state
from tilewright._autotune.install import install
from tilewright._autotune.locations import find
from tilewright._autotune.miss import Guess, KernelMiss
from tilewright._autotune.recorded_call import Reader
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError, NotTunedError
from tilewright._core.store.entry import candidate_to_json
from tilewright._gpu.capacity import check_memory
from tilewright._gpu.scratch import allocate_scratch_on
from tilewright._tuner.policy import resolve

ZEROS = "its integer tensors held zeros; if they steer it, tune it in its program instead"


def tune_kernel(
    recorded: dict[str, Any], device: Device, where: torch.device | None
) -> dict[str, Any]:
    """This raises ArgumentError if it cannot be done."""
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
    call = Call(tuner, tuple(args), {"grid": reader.grid(), "warmup": False} | keywords)
    winners = current_state(tuner).stored(call, settings.current())
    if not winners.store.persists:
        raise ArgumentError("its results do not persist; see cache_results")
    miss = KernelMiss(call, winners)
    before, found = miss.load(), resolve(miss)
    config, entry = found.config if isinstance(found, Guess) else found, miss.load()
    chosen = next(candidate for candidate, given in call.candidates().items() if given == config)
    trial = None if isinstance(found, Guess) else entry.trials.get(chosen)
    return {
        "choice": candidate_to_json(chosen),
        "summary": str(chosen).removeprefix("config "),
        "source": "predicted" if trial is None else "stored" if entry == before else "measured",
        "time_us": trial.time_us if trial else None,
        **({"note": ZEROS} if reader.has_zeroed_integers else {}),
    }


@cache
def _prepare(where: torch.device) -> None:
    """The process is set up as the recorded program had it."""
    install()
    allocate_scratch_on(where)
