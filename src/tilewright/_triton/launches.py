"""A watcher can stand between this thread and its launches of `@triton.jit` functions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from tilewright._core.patches import WATCHED_LAUNCHES

# It gets the function, its arguments and a call that launches it, and returns what that returns.
Watcher = Callable[[Any, tuple[tuple[Any, ...], dict[str, Any]], Callable[[], Any]], Any]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_launches(watcher: Watcher | None) -> Iterator[None]:
    """None hides the block from any watcher. Watching threads must take turns."""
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
        launch = partial(stock, self, *args, grid=grid, warmup=warmup, **kwargs)
        if warmup or (watcher := _watcher.get()) is None:
            return launch()
        with watching_launches(None):
            return watcher(self, (args, kwargs | {"grid": grid}), launch)

    return run
