"""`Calls` runs a function under watch, to learn what it compiles and what it writes.

A call is cut short at a kernel that has yet to compile, and made again when it has. Skipping the
launch would find the next kernel sooner, but would hand garbage to the function's own code, which
might index with it, loop on it, or cache it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.builds import Build, Builder
from tilewright._autotune.function.memory import FunctionMemory, Output
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.timer import Run
from tilewright._torch.machinery import without_modes
from tilewright._torch.operations import watching_operations
from tilewright._triton import interpreter, jit
from tilewright._triton.launches import can_watch, watching_launches
from tilewright._tuner.policy import SEARCHING

# For one config and kernel. An autotuner inside the function would start anew for each of its own.
MAX_CUTS = 4


class _NotCompiled(BaseException):
    """It passes the function's `except Exception`, as Ctrl-C does."""


@dataclass
class Finished:
    outputs: list[Output]
    compile_s: float


class Calls:
    """As a context manager, it leaves memory as it found it."""

    def __init__(self, where: torch.device, mutates: list[Tensor], builder: Builder) -> None:
        self.where, self._builder = where, builder
        self.memory = FunctionMemory(where, mutates)
        self._cuts: Counter[Hashable] = Counter()
        self._awaited: Build | None = None
        self._compile_s: dict[Hashable, float] = defaultdict(float)

    def __enter__(self) -> "Calls":
        if not can_watch():
            raise CannotRestoreError("its launches cannot be watched")
        with ExitStack() as stack:
            stack.enter_context(SEARCHING)
            # A backward pass then launches from this thread, where it is seen.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self.memory.protected())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def attempt(self, work: Run, name: Hashable) -> Finished | Build:
        """The result is the build to wait for, if the call was cut short."""
        self._awaited = None
        try:
            finished = self._call(work, name)
        except BaseException as error:
            # C++ on the way may have changed its type.
            if not (self._awaited and isinstance(error, _NotCompiled | Exception)):
                raise
        return self._awaited or finished

    def finish(self, work: Run) -> Finished:
        """The call waits for whatever it needs compiled."""
        self._awaited = None
        return self._call(work, None)

    def _call(self, work: Run, name: Hashable | None) -> Finished:
        self.memory.reset()
        with (
            watching_operations(self.memory.around_operation, enters=True),
            watching_launches(partial(self._around_launch, name)),
        ):
            returned = work()
        return Finished(self.memory.outputs(returned), self._compile_s.pop(name, 0.0))

    def _around_launch(
        self, name: Hashable | None, kernel: Any, arguments: jit.Arguments, launch: Run
    ) -> Any:
        with without_modes():
            if jit.is_interpreted(kernel):
                interpreter.install_fixes()
            compiled = None if jit.is_interpreted(kernel) else self._load(name, kernel, arguments)
            self.memory.before_launch(kernel.__name__, compiled, jit.by_name(kernel, arguments))
            return launch()

    def _load(self, name: Hashable | None, kernel: Any, arguments: jit.Arguments) -> Any:
        """A launch that follows a cut, as in a `finally`, only starts compiling."""
        build = self._builder.plan_launch(kernel, arguments)
        may_cut = name is not None and self._cuts[name, id(kernel)] < MAX_CUTS
        self._builder.submit([build], urgent=not may_cut)
        if self._awaited or (may_cut and not build.done()):
            self._cuts[name, id(kernel)] += not self._awaited
            self._awaited = self._awaited or build
            raise _NotCompiled
        self._compile_s[name] += build.finish()
        compiled = jit.compiled_kernel(kernel, arguments)
        build.confirm(compiled)
        compiled._init_handles()
        return compiled
