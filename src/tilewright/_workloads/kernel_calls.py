"""Tunes someone's kernel from the transcript of a call."""

from functools import cache
from typing import Any

import torch
import triton

from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import current_state
from tilewright._autotune.install import install
from tilewright._autotune.locations import find
from tilewright._autotune.miss import Guess, Miss
from tilewright._autotune.transcript import Reader
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError, NotTunedError
from tilewright._core.record import candidate_to_json
from tilewright._gpu.capacity import check_memory

ZEROS = "its integer tensors held zeros; if they steer it, tune it in its program instead"


def tune_kernel(
    transcript: dict[str, Any], device: Device, where: torch.device | None
) -> dict[str, Any]:
    """Raises ArgumentError if it cannot be done."""
    if "omitted" in transcript:
        raise ArgumentError(f"{transcript['omitted']}; tune it by running its program")
    if where is None:
        raise ArgumentError("no model predicts for this kernel, so it needs a GPU")
    try:
        return _tune(transcript, device, where)
    except (ArgumentError, NotTunedError):
        raise
    except (Exception, SystemExit) as error:  # it is someone else's code
        raise ArgumentError(f"{type(error).__name__}: {error}") from error


def _tune(transcript: dict[str, Any], device: Device, where: torch.device) -> dict[str, Any]:
    check_memory("it", 2 * sum(transcript["storage_bytes"]), device, where)
    _prepare(where)
    tuner, reader = find(transcript["location"]), Reader(transcript, where)
    args, keywords = reader.arguments()
    call = Call(tuner, tuple(args), {"grid": reader.grid(), "warmup": False} | keywords)
    options, shelf = (
        current_state(tuner).options,
        current_state(tuner).shelf(call, settings.current()),
    )
    if not shelf.store.persists:
        raise ArgumentError("its results do not persist; see cache_results")
    before = shelf.load(key := shelf.key(call))
    found = Miss(call, options, shelf, None).resolve(lambda config: config, lambda: None)
    config, record = found.config if isinstance(found, Guess) else found, shelf.load(key)
    chosen = next(candidate for candidate, offered in call.offer().items() if offered == config)
    trial = None if isinstance(found, Guess) else record.trials.get(chosen)
    return {
        "choice": candidate_to_json(chosen),
        "summary": str(chosen).removeprefix("config "),
        "source": "predicted" if trial is None else "stored" if record == before else "measured",
        "time_us": trial.time_us if trial else None,
        **({"note": ZEROS} if reader.has_zeroed_integers else {}),
    }


@cache
def _prepare(where: torch.device) -> None:
    """As the recorded program had it."""
    install()
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=where))
