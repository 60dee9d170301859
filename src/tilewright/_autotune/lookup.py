"""Looks up the winner of a user's kernel for a call that is only being traced."""

import logging
from itertools import takewhile
from typing import Any

from tilewright._autotune import install
from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import TUNERS, current_state
from tilewright._autotune.space import Config
from tilewright._core.counts import count_miss
from tilewright._triton.jit import innermost
from tilewright._tuner import policy

logger = logging.getLogger("tilewright")


def is_ours(jit: Any) -> bool:
    return install.is_installed() or any(innermost(tuner) is jit for tuner in TUNERS)


def known_winner(traced: Any, arguments: dict[str, Any]) -> Config | None:
    """Find the config for a graph, with no launch. `traced` may be a tracer's copy of the tuner."""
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
    state = current_state(tuner)
    names = takewhile(arguments.__contains__, tuner.arg_names)
    positional = {name: arguments[name] for name in names}
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    call = Call(tuner, (*positional.values(),), keywords)
    winner = state.cached(tuner, call.key())
    if winner:
        return winner
    tunable = state.tunable(call)
    choice = policy.resolve_for_graph(tunable)
    if choice is None:
        return None
    if choice.is_miss:
        count_miss()
    return tunable.space.config(choice.candidate)
