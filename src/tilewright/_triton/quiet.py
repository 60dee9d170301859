"""Triton prints all the PTX that ptxas refuses. In a search, the trial's reason says enough."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from tilewright._core.patches import QUIET_ASSEMBLER

REFUSAL = "`ptxas` stderr"

_is_quiet = ContextVar("quiet", default=False)


@contextmanager
def quiet_assembler() -> Iterator[None]:
    """Only this thread is affected, which redirecting the standard output could not promise."""
    _shadow_print()
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


@cache
def _shadow_print() -> None:
    from triton.backends import backends

    with QUIET_ASSEMBLER.guard():
        if "nvidia" in backends:
            backends["nvidia"].compiler.make_cubin.__globals__["print"] = _print


def _print(*values: Any, **options: Any) -> None:
    if not (_is_quiet.get() and any(REFUSAL in str(value) for value in values)):
        print(*values, **options)
