"""A call that is only being traced can still look its kernel's winner up."""

import logging
from itertools import takewhile
from typing import Any

from tilewright._autotune import install
from tilewright._autotune.call import Call
from tilewright._autotune.configs import Config
from tilewright._autotune.dispatch import TUNERS, current_state
from tilewright._autotune.miss import KernelMiss
from tilewright._core import settings
from tilewright._core.counts import COUNTS
from tilewright._torch.switches import is_deterministic
from tilewright._triton.jit import innermost

logger = logging.getLogger("tilewright")


def is_ours(jit: Any) -> bool:
    return install.is_installed() or any(innermost(tuner) is jit for tuner in TUNERS)


def known_winner(traced: Any, arguments: dict[str, Any]) -> Config | None:
    """`traced` may be a tracer's copy of the tuner. Nothing is launched, compiled or timed."""
    jit = innermost(traced)
    if hasattr(traced, "_tilewright") or (install.is_installed() and traced.keys):
        tuners = [traced]
    else:
        tuners = [tuner for tuner in TUNERS if innermost(tuner) is jit]
    if len(tuners) != 1:
        return None
    try:
        return _winner(tuners[0], arguments)
    except Exception as error:  # a pruner may want the tensors' contents
        logger.info("%s: no winner can be looked up in a trace: %r", jit.__name__, error)
        return None


def _winner(tuner: Any, arguments: dict[str, Any]) -> Config | None:
    state, config = current_state(tuner), settings.current()
    names = takewhile(arguments.__contains__, tuner.arg_names)
    positional = {name: arguments[name] for name in names}
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    call = Call(tuner, (*positional.values(),), keywords)
    if winner := state.cached(tuner, call.key()):
        return winner
    stored, candidates = state.stored(call, config), call.candidates()
    entry = stored.load(call, stored.key(call), candidates)
    found = stored.winner(tuner.configs, entry, candidates, config)
    if found and entry.is_disputed(found):
        stored.warn_of_dispute(entry.key)
    if found is None and config.mode == "serve":  # or else Inductor would time them
        COUNTS.misses += 1
        found = KernelMiss(call, stored).predictions(entry)[0].candidate
    if found is None and is_deterministic():  # likewise
        found = next(iter(candidates))
    return found and candidates[found]
