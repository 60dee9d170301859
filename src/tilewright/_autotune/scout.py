"""The scout finds the kernels that come next, so that they compile on the cores a search leaves.

A layer's kernels are met one by one, and a search lasts as long as its slowest compilation. So a
sandbox makes a dry run of the rest of the layer, and reports what each launch would compile. It
only ever fills Triton's cache: a wrong guess costs time on idle cores, and changes no choice.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tilewright._autotune.call import Call
from tilewright._autotune.space import Config
from tilewright._core.compilation import IrSpec
from tilewright._core.settings import is_switched_on
from tilewright._gpu.pool import AHEAD, POOL, Job
from tilewright._gpu.sandbox import Send, in_sandbox
from tilewright._torch.dry_run import dry_run, is_possible, may_be_in_function, offsets_among
from tilewright._triton import jit
from tilewright._triton.jit import FrontEnd
from tilewright._triton.launches import Arguments, can_watch, watching_launches


class Scout:
    def __init__(self) -> None:
        self._jobs: dict[tuple[str, str], Job | None] = {}  # None once it has been asked for
        self._send: Send | None = None
        self._front_end = FrontEnd()
        self._listener = threading.Thread()
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """A forked child has no threads to finish the jobs."""
        self._jobs, self._lock = dict.fromkeys(self._jobs), threading.Lock()

    @property
    def is_dry_run(self) -> bool:
        return self._send is not None

    def start(self, call: Call) -> None:
        if not is_switched_on("TILEWRIGHT_LOOK_AHEAD") or self._listener.is_alive():
            return
        with suppress(Exception):  # such as no memory for a fork: the search needs no scout
            # CUDA refuses a fork's calls, which other runtimes are not known to do.
            is_wanted = jit.targets_cuda() and may_be_in_function()
            if is_wanted and can_watch() and is_possible(call.where):
                run = partial(dry_run, call.where, offsets_among(call.tensors))
                found = in_sandbox(partial(self._explore, run, jit.device_properties()))
                self._listener = jit.in_background(partial(self._compile, found))

    def take(self, cache_hash: str) -> Job | None:
        """Take over the job that was started ahead, if there is one. It now has priority."""
        key = (cache_hash, jit.cache_folder())
        with self._lock:
            job, self._jobs[key] = self._jobs.get(key), None
        return job if job and POOL.take_over(job) else None

    def foresee(self, call: Call, configs: Iterable[Config]) -> None:
        """Report the configs that a search would compile, the likeliest first, during a dry run."""
        for rank, config in enumerate(configs):
            with suppress(Exception):  # the search will meet it too
                if arguments := call.rehearsed(config).jit_arguments(config):
                    self._report(call.jit, arguments, rank)

    def _explore(self, run: Callable[[], None], properties: Any, send: Send) -> None:
        self._send = send
        jit.answer_device_properties(properties)
        with watching_launches(lambda kernel, arguments, _: self._report(kernel, arguments)):
            run()

    def _report(self, kernel: Any, arguments: Arguments, rank: int = 0) -> None:
        compilation = jit.missing_compilation(kernel, arguments)
        if self._send is None or compilation is None:
            return
        if (key := (compilation.cache_hash, jit.cache_folder())) not in self._jobs:
            self._jobs[key] = None
            self._send((self._front_end.spec(compilation), compilation.source.signature, rank))

    def _compile(self, found: Iterator[tuple[IrSpec, dict[str, Any], int]]) -> None:
        """Each kernel's first config goes before any's second, as a search may skip its last."""
        for spec, signature, rank in found:
            jit.start_building_launcher(signature, spec.target, spec.options)
            with self._lock:
                if (key := (spec.cache_hash, spec.cache_folder)) not in self._jobs:
                    self._jobs[key] = POOL.submit(spec, AHEAD + rank)


SCOUT = Scout()
