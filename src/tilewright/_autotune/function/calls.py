"""Calls a user's function under the guard, and tells it of each launch and operator on the way.

A call may be cut short at a kernel that has yet to compile, and made again when it has, so that
other configs go on meanwhile. Skipping the launch would find the next kernel sooner, but would
hand garbage to the function's own code, which might index with it, loop on it, or cache it.
"""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.builds import Builder, KernelBuild
from tilewright._autotune.function.training import TrainingState
from tilewright._core.errors import ArgumentError
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.snapshot import memory_of, spare_copy
from tilewright._gpu.timer import Run
from tilewright._torch.machinery import without_modes
from tilewright._torch.operations import (
    COMPILED_GRAPH,
    Operation,
    plain_tensors,
    watch_graphs,
    watching_operations,
)
from tilewright._triton import interpreter, jit
from tilewright._triton.launches import Arguments, watching_launches
from tilewright._tuner.launch import KernelLaunch
from tilewright._tuner.memory import POISON, Memory, Output, address_of
from tilewright._tuner.policy import SEARCHING
from tilewright._tuner.tunable import NotCompiledError

# For one config and kernel. An autotuner inside the function would start anew for each of its own.
MAX_CUTS = 4

# For each place in users' code that has launched in a call that ran to its end: the storages that
# the call had allocated by then, and had yet to fill. If they are all gone, it has cached none.
_unfilled_at: dict[Hashable, list[weakref.ref[Any]]] = {}


class _Cut(BaseException):
    """Ends a call. It passes the function's `except Exception`, as Ctrl-C does."""


class Calls:
    """The calls of one function under one guard."""

    def __init__(self, memory: Memory, mutates: list[Tensor], builder: Builder) -> None:
        self._memory, self._builder = memory, builder
        self._mutates = plain_tensors(mutates)
        self.cuts: Counter[Hashable] = Counter()
        self.compile_times_s: dict[Hashable, list[float]] = defaultdict(list)  # by config
        memory.hold(SEARCHING)
        # A backward pass then launches from this thread, where it is seen.
        memory.hold(torch.autograd.set_multithreading_enabled(False))
        memory.declare(self._mutates, is_read=True)
        # Memory that a call gets past the dispatcher looks like the caller's, but is written once.
        memory.runs_to_count = 2
        self.training = TrainingState(memory)
        self.last = _Call(self, memory, builder, None)

    def run(self, work: Run, config: Hashable | None = None) -> Any:
        """Call the function, and return what it returns.

        If a `config` names the call, it may be cut short, which raises NotCompiledError.
        """
        memory = self._memory
        returned = self._once(work, config)
        new = _new_outputs(memory)
        if not new:
            return returned
        values = {output: spare_copy(output.tensor) for output in new}
        del returned
        memory.start_again()
        returned = self._once(work, None)
        newer = _new_outputs(memory)
        if {output.region for output in newer} & {output.region for output in new}:
            raise CannotRestoreError("it writes to another part of a tensor in each call")
        filled_once = [output for output in new if _is_dropped(output, values[output], memory)]
        if newer or not filled_once:
            return returned
        for output in filled_once:  # the function will take it for filled from now on
            memory.keep(output, values[output])
        memory.start_again()
        return self._once(work, None)

    def _once(self, work: Run, config: Hashable | None) -> Any:
        for tensor in self._mutates:
            self._memory.will_write(tensor, "a tensor in mutates")
        self.last = _Call(self, self._memory, self._builder, config)
        returned = self.last.make(work)
        self.training.note_cleared_gradients()
        if not watch_graphs():
            raise CannotRestoreError("what compiled code writes cannot be watched")
        return returned


class _Call:
    """One call, with the watchers of its launches and its operators."""

    def __init__(
        self, calls: Calls, memory: Memory, builder: Builder, config: Hashable | None
    ) -> None:
        self._cuts, self._training = calls.cuts, calls.training
        self._compile_times_s = calls.compile_times_s[config]
        self._memory, self._builder, self._config = memory, builder, config
        self._awaited: KernelBuild | None = None
        self._places: list[Hashable] = []  # of its launches so far
        # By address: how many launches came before each new storage, and the storage.
        self._allocated: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._unfilled_at: dict[Hashable, list[weakref.ref[Any]]] = defaultdict(list)
        self.has_read_a_number = self.has_allocated = False

    def make(self, work: Run) -> Any:
        try:
            with (
                watching_operations(self._around_operation, enters=True),
                watching_launches(self._around_launch),
            ):
                returned = work()
        except BaseException as error:
            # C++ on the way may have changed its type.
            if not (self._awaited and isinstance(error, _Cut | Exception)):
                raise
        if self._awaited:
            raise NotCompiledError(self._awaited)
        for place in self._places:
            if not _is_safe_to_cut(place):
                _unfilled_at[place] = self._unfilled_at[place]
        return returned

    def _around_operation(self, operation: Operation, run: Run) -> Any:
        memory = self._memory
        self.has_read_a_number |= operation.reads_a_number
        self._training.note(operation.tensors, operation.keywords.get("generator"))
        for tensor in operation.written:
            memory.keep_version(tensor)
            memory.will_write(tensor, f"a tensor that {operation.name} writes")
            self._note_write(tensor)
        if operation.computes:
            for tensor in operation.tensors:
                memory.will_read(tensor)
        # A graph has named all that it writes, and its own buffers would pass for the caller's.
        with watching_launches(None) if operation.name == COMPILED_GRAPH else nullcontext():
            result = run()
        for tensor in operation.allocated(result):
            memory.has_allocated(tensor)
            self.has_allocated = True
            storage = weakref.ref(tensor.untyped_storage())
            self._allocated[address_of(tensor)] = (len(self._places), storage)
            if operation.leaves_blank:
                # A recycled buffer may hold the right answer, and hide what a config skips.
                # Integers may be indices, for which zero is the safest.
                memory_of(tensor).fill_(POISON if tensor.is_floating_point() else 0)
        return result

    def _around_launch(
        self, kernel: Any, arguments: Arguments, send: Callable[[Arguments], Any]
    ) -> Any:
        with without_modes():
            self._places.append(_place_of_launch())
            if jit.is_interpreted(kernel):
                interpreter.install_fixes()
            compiled = None if jit.is_interpreted(kernel) else self._load(kernel, arguments)
            values = jit.by_name(kernel, arguments)
            launch = KernelLaunch(kernel.__name__, compiled, values, arguments, send)
            self._training.note([tensor for _, tensor, _ in launch.tensors])
            for _, tensor, access in launch.tensors:
                _check_device(launch, tensor, self._memory.where)
                if access.writes:
                    self._note_write(tensor)
            return self._memory.launch(launch)

    def _load(self, kernel: Any, arguments: Arguments) -> Any:
        """Compile a kernel, or cut the call short. After a cut, a launch only starts compiling."""
        build = self._builder.plan_launch(kernel, arguments)
        may_cut = (
            self._config is not None
            and self._cuts[self._config, id(kernel)] < MAX_CUTS
            and _is_safe_to_cut(self._places[-1])
            and not _new_outputs(self._memory)  # `Calls.run` has yet to see what they are
        )
        self._builder.submit([build], urgent=not may_cut)
        if self._awaited:
            raise _Cut
        if may_cut and not build.done():
            self._cuts[self._config, id(kernel)] += 1
            self._awaited, build.is_partial = build, True
            raise _Cut
        self._compile_times_s.append(build.finish())
        compiled = jit.compiled_kernel(kernel, arguments)
        build.confirm(compiled)
        compiled._init_handles()
        return compiled

    def _note_write(self, tensor: Tensor) -> None:
        """Note that a storage of the call's own was still unfilled at each launch since it came."""
        if address_of(tensor) in self._allocated:
            launches_before, storage = self._allocated[address_of(tensor)]
            for place in self._places[launches_before:]:
                self._unfilled_at[place].append(storage)
            self._allocated[address_of(tensor)] = (len(self._places), storage)


def _place_of_launch() -> Hashable:
    """Name where a launch is made, by the calls that lead to it from the tuned function."""
    steps = []
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_code is _Call.make.__code__:
            break
        steps.append((frame.f_code, frame.f_lasti))
    return tuple(steps)


def _is_safe_to_cut(place: Hashable) -> bool:
    """Whether a call is known to leave no table half filled if it ends here."""
    unfilled = _unfilled_at.get(place)
    return unfilled is not None and all(storage() is None for storage in unfilled)


def _new_outputs(memory: Memory) -> list[Output]:
    """List what the call in progress has written, and no earlier one."""
    return [output for output in memory.written_now if not memory.runs_that_wrote[output]]


def _is_dropped(output: Output, first_value: Tensor, memory: Memory) -> bool:
    """Whether the second call has left an output unwritten that the first wrote."""
    if output.is_certain or output not in memory.written_now:
        return output not in memory.written_now
    return output.region.is_unchanged() and not output.region.has_saved(output.tensor, first_value)


def _check_device(launch: KernelLaunch, tensor: Tensor, where: torch.device) -> None:
    if tensor.is_cuda and where.type == "cuda" and tensor.device != where:
        raise ArgumentError(
            f"{launch.name} runs on {tensor.device}, but tune times {where}: "
            f"call it under torch.cuda.device({tensor.device.index})"
        )
