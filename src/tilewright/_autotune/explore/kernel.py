"""Makes one call of a kernel explorable, and decides what may change in it."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

from tilewright._autotune.builds import KernelBuild, loaded_kernel
from tilewright._autotune.call import Call
from tilewright._autotune.explore import table
from tilewright._autotune.explore.space import ExploredSpace, tiles_of, with_budget
from tilewright._autotune.kernel import KernelDefinition, KernelTunable
from tilewright._autotune.space import Config
from tilewright._core.launch import leaves
from tilewright._core.trial import Candidate
from tilewright._triton import jit, source
from tilewright._triton.effects import is_self_contained
from tilewright._tuner.check import Checker
from tilewright._tuner.isolation import obstacle_to_fencing, shared_quarantine
from tilewright._tuner.launch import tensor_of
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.references import ByAuthor

NUMBERS = (bool, int, float)


class Exploration(KernelTunable):
    """A search from `start`, the config that the call would run if nothing were explored."""

    space: ExploredSpace
    is_optional = True

    def __init__(self, call: Call, definition: KernelDefinition, start: Config) -> None:
        super().__init__(call, definition)
        self._start, self._has_searched = start, True  # no scout can tell where a walk will go
        self.options = with_budget(self.options)
        moved_bytes = sum(tensor.nbytes for tensor in call.tensors)
        self.space = ExploredSpace(
            [start],
            [start],
            self.options,
            call.tuner.arg_names,
            tiles=self._tiles(),
            launch_options=self._launch_options(),
            is_allowed=self._passes_pruner,
            smem_bytes=self.device.smem_bytes,
            floor_us=moved_bytes / self.device.dram_bytes_per_us,
            others_us=0.0 if self.options.explore else table.pass_us(),
        )
        constants = {n: call.named[n] for n in jit.constexprs_of(call.jit) if n in call.named}
        first_bytes = next((v.nbytes for v in call.named.values() if hasattr(v, "nbytes")), 0)
        self.key["explored"] = {
            "start": str(self.space.start),
            "constants": source.digest([str(source.describe([*constants.items()]))]),
            "bytes": 4 ** (first_bytes.bit_length() // 2),
        }

    def at_these_sizes(self, finalists: Sequence[Candidate]) -> "Exploration":
        """Make the search that checks and times a few winners at exactly this call's sizes."""
        race, call = copy.copy(self), self.call
        race.space = replace(self.space, finalists=finalists)
        sizes = sizes_of(tuple(call.named.values())), call.grid(self._start)
        race.key = self.key | {"explored": self.key["explored"] | {"sizes": str(sizes)}}
        return race

    def changes_tile(self, candidate: Candidate) -> bool:
        """Whether the kernel is given other values, as it may be by a heuristic on `num_warps`."""
        if self.space.changes_layout(candidate):
            return True
        ours, theirs = map(self.call.jit_values, (self.space.config(candidate), self._start))
        return any(isinstance(v, NUMBERS) and v != theirs[name] for name, v in ours.items())

    def getting_ready(self) -> AbstractContextManager[Any]:
        """Start the isolating process while an author's one config compiles, and not after."""
        if not self.options.explore:
            return nullcontext()
        return closing(shared_quarantine(self.where, self.device.interpreted, waits=False))

    def obstacle(self) -> str | None:
        launch = self.call.launch(self._start, loaded_kernel(self.call, self._start))
        if launch.compiled is None and not self.call.interpreted:
            return "a decorator hides its launch"
        if launch.compiled and not (self.options.explore or is_self_contained(launch.compiled)):
            return "it may print, or wait for other kernels"
        return obstacle_to_fencing(launch, self.where)

    def load_guess(self, candidate: Candidate) -> None:
        """Leave the start, which is the only guess, for the caller's launch to compile."""

    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        start = self.space.start
        reference = cache(lambda: self.bind(start, KernelBuild()).run_guarded)
        return ByAuthor(memory, runs, self.options.scratch, start, reference, self.changes_tile)

    def _tiles(self) -> list[str]:
        call = self.call
        # Nothing checks a scratch buffer, whose size may follow the tile. Integers in memory may
        # be lengths, which change from call to call unseen. A subclass's pruner knows only a list.
        has_indices = any(_holds_indices(tensor) for tensor in call.tensors)
        if self.options.scratch or has_indices or call.has_own_pruner:
            return []
        return tiles_of(call.tuner.configs, self._start, is_asked=bool(self.options.explore))

    def _launch_options(self) -> list[str]:
        names = ["num_warps", "num_stages"]
        if not self.device.is_amd and not self.device.interpreted:
            names.append("maxnreg")
            has_own = "ptx_options" in self.call.kwargs | self._start.kwargs
            if not has_own and not jit.default_assembler_options():
                names.append("ptx_options")
        return names

    def _passes_pruner(self, config: Config) -> bool:
        call = self.call
        if not call.tuner.early_config_prune:
            return True
        offered = [*call.tuner.configs, copy.copy(config)]
        try:
            return config in call.tuner.early_config_prune(offered, call.positional, **call.kwargs)
        except Exception:  # it was written for the author's configs alone
            return False


def sizes_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """List all that a kernel can know of a call's size: its integers, and its tensors' layouts."""
    sizes: list[Any] = []
    for leaf in leaves(values):
        tensor = tensor_of(leaf)
        if tensor is not None:
            sizes.append((*leaf.shape, *tensor.stride()) if hasattr(leaf, "shape") else ())
        elif hasattr(leaf, "__index__"):
            sizes.append(leaf.__index__())
    return tuple(sizes)


def _holds_indices(tensor: Any) -> bool:
    return not tensor.is_floating_point() and tensor.element_size() > 1
