"""Lets a watcher stand between this thread and its launches of `@triton.jit` functions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from tilewright._core.patches import WATCHED_LAUNCHES

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# It gets the function, its arguments, and a call that launches it on such arguments.
Watcher = Callable[[Any, Arguments, Callable[[Arguments], Any]], Any]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_launches(watcher: Watcher | None) -> Iterator[None]:
    """Show the block's launches to a watcher, or to none. Watching threads must take turns."""
    with ExitStack() as stack:
        stack.callback(_watcher.reset, _watcher.set(watcher))
        # Triton's own hooks see a launch only by function, or without its arguments.
        for kind in _kinds() if watcher else ():
            stack.callback(setattr, kind, "run", kind.run)
            kind.run = _watched(kind.run)
        yield


@cache
def can_watch() -> bool:
    """Launch an empty shell of each kind of function, which only a watcher can answer for."""
    with WATCHED_LAUNCHES.guard(), watching_launches(lambda *_: "seen"):
        for kind in _kinds():
            if object.__new__(kind)[(1,)]() != "seen":
                raise RuntimeError(f"a launch of a {kind.__name__} does not go through `run`")
    return WATCHED_LAUNCHES.fault is None


def _kinds() -> tuple[Any, ...]:
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    return JITFunction, InterpretedFunction


def _watched(stock: Any) -> Any:
    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        def send(arguments: Arguments) -> Any:
            return stock(self, *arguments[0], warmup=warmup, **arguments[1])

        watcher, arguments = _watcher.get(), (args, kwargs | {"grid": grid})
        if warmup or watcher is None:
            return send(arguments)
        with watching_launches(None):
            return watcher(self, arguments, send)

    return run
