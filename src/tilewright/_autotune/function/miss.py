"""A `FunctionMiss` is a call of `tilewright.tune`."""

import json
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.builds import Build, Builder
from tilewright._autotune.call import device_at
from tilewright._autotune.config_miss import ConfigMiss
from tilewright._autotune.configs import Config, named
from tilewright._autotune.function.bench import FunctionBench
from tilewright._autotune.function.calls import Calls
from tilewright._autotune.function.result import Result, result_of
from tilewright._autotune.options import Options
from tilewright._autotune.winners import Winners
from tilewright._core import settings
from tilewright._core.counts import COUNTS
from tilewright._core.device import Device
from tilewright._core.errors import NotTunedError
from tilewright._core.search.neighbour_guide import Precedent
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Trials
from tilewright._core.store.entry import Entry
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.probe import capturing, current_gpu, interpreting
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import FrontEnd
from tilewright._triton.launches import can_watch
from tilewright._triton.source import digest
from tilewright._tuner.keys import platform_key


@dataclass(frozen=True)
class Request:
    function: Callable[[Config], Any]
    configs: list[Config]
    name: str
    sources: list[str]  # digests of the code whose editing drops a result
    definition: Callable[..., Any] | None  # None if its edits cannot be told from other functions
    arguments: dict[str, Any] | None  # None if the result is not to be stored
    mutates: list[Tensor]
    options: Options


@dataclass
class _Background:
    builder: Builder
    chosen: list[Candidate]
    waiting: dict[Candidate, Build]


# In `background` mode, each call of `tune` takes up the compiling where the last one left it.
_BACKGROUNDS: dict[Hashable, _Background] = {}


@lru_cache(maxsize=4)
def _front_end(name: str, device: Device) -> FrontEnd:
    """It is the serial part of compiling, and a function's next key has most kernels in common."""
    return FrontEnd()


class FunctionMiss(ConfigMiss[Result]):
    def __init__(self, request: Request) -> None:
        self._request, self.where = request, current_gpu() or torch.device("cpu")
        self._device = device_at(self.where, interpreting())
        verify, persists = request.options.verify, request.arguments is not None
        key = {
            "op": "kernel",
            "kernel": request.name,
            "source": digest(request.sources),
            "do_bench": None,
            "verify": "reference" if callable(verify) else verify,
            "arguments": request.arguments or {},
            "dtypes": {},
            **platform_key(self._device),
        }
        winners = Winners(
            request.name, request.options, settings.current(), persists, request.definition
        )
        super().__init__(winners, key, request.configs, named(request.configs))
        self.may_search = can_watch()
        self._identity = json.dumps(key, sort_keys=True), self.scope

    def stored(self, entry: Entry) -> Result | None:
        winner = self._stored_winner(entry)
        return self._result(entry, winner, "stored") if winner else None

    def not_tuned(self, entry: Entry) -> NotTunedError:
        if self.store.persists:
            return super().not_tuned(entry)
        return NotTunedError(f"mode is frozen, and {self} has no key to be looked up by")

    def stand_in(self, entry: Entry) -> Result:
        COUNTS.misses += 1
        return super().stand_in(entry)

    def compile(self, estimate: Estimate) -> Result:
        """Only a call shows whether a config compiles and fits. A capture would record it."""
        config = self._configs[estimate.candidate]
        if not interpreting() and not capturing(self.where):
            try:
                with self._calls(self._builder()) as calls:
                    calls.finish(partial(self._request.function, config))
            except (torch.OutOfMemoryError, CannotRestoreError):
                pass  # then it is taken on trust
            except Exception as error:
                self._errors.append(error)
                raise CandidateError(Status.COMPILE_ERROR, describe_error(error)) from None
        self._warn_if_disputed(estimate.candidate)
        return Result(config)

    def compile_in_background(self, meanwhile: Result) -> Result:
        if self._identity not in _BACKGROUNDS:
            chosen = self._worth_compiling()
            waiting = {} if interpreting() else {c: Build() for c in chosen}
            _BACKGROUNDS[self._identity] = _Background(self._builder(), chosen, waiting)
        background = _BACKGROUNDS[self._identity]
        with self._calls(background.builder) as calls:
            for candidate in [c for c, build in background.waiting.items() if build.done()]:
                del background.waiting[candidate]
                work = partial(self._request.function, self._configs[candidate])
                with suppress(Exception):  # the search will meet it again
                    if isinstance(outcome := calls.attempt(work, candidate), Build):
                        background.waiting[candidate] = outcome
        return meanwhile

    def has_compiled(self) -> bool:
        background = _BACKGROUNDS.get(self._identity)
        return not self._is_timed or bool(background and not background.waiting)

    def search(self, entry: Entry, trials: Trials, journal: Journal) -> tuple[Trial, bool]:
        request, earlier = self._request, _BACKGROUNDS.pop(self._identity, None)
        runs = {c: partial(request.function, config) for c, config in self._configs.items()}
        with self._calls(earlier.builder if earlier else self._builder()) as calls:
            bench = FunctionBench(
                request.name, calls, self._device, runs, request.options, trials, journal
            )
            with closing(bench):
                final = self._final(interpreting())
                return self._search(entry, trials, bench, final, earlier.chosen if earlier else ())

    def measured(self, entry: Entry, trials: Trials, took_s: float) -> Result:
        return self._result(entry, entry.winners[self.scope], "measured")

    def _precedents(self) -> list[Precedent]:
        """The first config is the caller's best guess, so it seeds the search as a winner would."""
        return [Precedent(0.0, next(iter(self._configs)), {}), *super()._precedents()]

    def _builder(self) -> Builder:
        return Builder(_front_end(self._request.name, self._device))

    def _calls(self, builder: Builder) -> Calls:
        return Calls(self.where, self._request.mutates, builder)

    def _result(self, entry: Entry, winner: Candidate, source: str) -> Result:
        if entry.is_disputed(winner):
            self._winners.warn_of_dispute(self.key)
        return result_of(self._configs, entry.trials, winner, source)
