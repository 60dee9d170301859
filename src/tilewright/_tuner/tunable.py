"""The interface between the tuner and what it tunes: an op, a user's kernel, or a function.

A `Tunable` says how to compile and run the candidates of its `Space`. It never decides when:
that is up to `policy.resolve`, which answers with a `Choice`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal

import torch

from tilewright._core.device import Device
from tilewright._core.launch import Resources
from tilewright._core.search.neighbour_guide import PastSearch
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import Guide, Trials
from tilewright._core.store.entry import Entry, Key, Scope, Signature, TimedCall
from tilewright._core.store.folder import Store, call_of
from tilewright._core.trial import Candidate, Trial
from tilewright._gpu.pool import Job
from tilewright._gpu.timer import Run
from tilewright._torch.switches import is_deterministic
from tilewright._tuner.check import Checker
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.options import Options
from tilewright._tuner.stopwatch import Stopwatch

if TYPE_CHECKING:
    from tilewright._tuner.winners import Definition


@dataclass(frozen=True)
class SearchStart:
    """What a space is told when a search is about to start."""

    effort: str
    past_searches: Sequence[PastSearch]  # for other keys, the nearest first
    in_background: bool = False  # all is compiled ahead, so the search may wait for nothing more
    compiled: Collection[Candidate] = ()  # what has been compiled in the background
    results_differ: Callable[[], bool] = lambda: False  # among the candidates tried so far


class Space(ABC):
    """The candidates that may run a problem: some to start from, and a way to make more."""

    is_whole = True  # or else a broken patch has cost it candidates, and its winner is not stored
    invents = False  # candidates that nobody has vouched for

    @abstractmethod
    def seeds(self) -> Sequence[Estimate]:
        """List the candidates that are known before any is timed, the likeliest winner first."""

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        """List the candidates that are one step from this one. They need not be seeds."""
        return []

    @abstractmethod
    def admits(self, candidate: Candidate) -> bool:
        """Whether a candidate is valid for the problem, even if no search would now propose it."""

    def is_invented(self, candidate: Candidate) -> bool:
        """Whether nobody has vouched for a candidate, so that it may well crash or be wrong."""
        return False

    @abstractmethod
    def guide(self, start: SearchStart) -> Guide:
        """Make the guide that picks the candidates for one search."""

    def first_batch(self, start: SearchStart) -> list[Candidate]:
        """List the candidates that are worth compiling before their search begins."""
        return self.guide(start).propose({})

    @abstractmethod
    def scope(self, effort: str) -> Scope:
        """Name this space in the store, as searched with this effort."""

    def is_covered_by(self, scope: Scope, entry: Entry) -> bool:
        """Whether the search that the entry holds under `scope` makes a new one needless."""
        return scope == self.scope(scope.effort)


class Urgency(Enum):
    """Says who is going to wait for a compilation."""

    CALL = auto()
    SEARCH = auto()
    BACKGROUND = auto()  # nobody, so starting it must not take long either


@dataclass
class Build:
    """The compilation of one candidate. It holds no tensor, so it may outlive its call."""

    jobs: list[Job] = field(default_factory=list)
    is_partial: bool = False  # the candidate may turn out to need more once this is done

    def done(self) -> bool:
        return not self.unfinished()

    def unfinished(self) -> list[Future[Any]]:
        return [job for job in self.jobs if not job.done()]

    def abandon(self) -> None:
        """Free the build's cores. By default it finishes, as other problems may share its code."""


class NotCompiledError(Exception):
    """A run was cut short at a kernel that is still compiling. Run it again after `build`."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.build = build


@dataclass
class Runner:
    """A compiled candidate, bound to its arguments."""

    run: Run  # as it is timed
    run_guarded: GuardedRun  # the same, but it tells the guard what it is about to write
    compile_times_s: list[float] = field(default_factory=list)  # a guarded run may add to them
    resources: Resources | None = None
    identity: Hashable = None  # equal for candidates that the GPU cannot tell apart


class Tunable(ABC):
    """One problem to choose a candidate for. `str` of it names it in messages."""

    key: Key
    space: Space
    device: Device
    where: torch.device
    options = Options()
    definition: "Definition | None" = None  # the user's kernel or function; None for an op
    private_store: Store | None = None  # takes its results, if they are not to persist
    needs_search = True  # or else a prediction is its answer in every mode
    may_search = True
    is_optional = False  # its first seed is right as it is, and a search could only be faster
    is_bitwise = False  # a candidate may win only if it gives the first working one's bits
    waits_for_all = False  # or else a search gives up slow compilations that are unlikely to win

    @abstractmethod
    def build(self, candidates: Sequence[Candidate], urgency: Urgency) -> dict[Candidate, Build]:
        """Start compiling the candidates."""

    @abstractmethod
    def load(self, candidate: Candidate) -> Resources | None:
        """Make a candidate ready for the caller. Raises if it does not compile or does not fit."""

    @abstractmethod
    def bind(self, candidate: Candidate, build: Build) -> Runner:
        """Make a candidate ready for the bench, once its build is done. Raises as `load` does."""

    @abstractmethod
    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        """Make the check of results. `runs` grows as candidates are bound."""

    def stopwatch(self, memory: Memory) -> Stopwatch:
        return Stopwatch(self.device, self.where, memory.reset_for_timing)

    def getting_ready(self) -> AbstractContextManager[Any]:
        """Start what an optional search is slow to get, for the block in which it may run."""
        return nullcontext()

    def obstacle(self) -> str | None:
        """Say why an optional search would be unsafe, if it would."""
        return None

    def protect(self, memory: Memory) -> None:  # noqa: B027
        """Tell the guard what a run may change without saying so."""

    def load_guess(self, candidate: Candidate) -> Resources | None:
        """Load a candidate that has never run on this problem."""
        return self.load(candidate)

    def fallback(self) -> Estimate | None:
        """Name what a server runs if nothing is stored. None stands for the best guess."""
        return None

    def must_repeat(self) -> bool:
        """Whether PyTorch has been asked for the same bits in every run, so no time may count."""
        return is_deterministic()

    def changes_tile(self, candidate: Candidate) -> bool:
        """Whether a candidate is invented, and the user's code sees the change."""
        return False

    def signature(self) -> Signature | None:
        """Describe the user's kernel for an export, or return None if this call cannot."""
        return None

    def timed_call(self, winner: Candidate) -> TimedCall | None:
        """Describe the call that a search has just timed, where the key does not tell all."""
        return None

    def workload_entry(self) -> dict[str, Any] | None:
        """Describe the problem for `tilewright tune`, or return None if that cannot tune it."""
        return None

    def __str__(self) -> str:
        return call_of(self.key)


@dataclass(frozen=True)
class Choice:
    """The candidate that is to run, and where the choice came from."""

    trial: Trial  # without samples if predicted
    source: Literal["measured", "stored", "predicted"]
    time_us: float
    trials: Trials = field(default_factory=dict)  # all that the store has for the key
    took_s: float | None = None  # the search, if there was one
    is_due: Callable[[], bool] | None = None  # in background mode: whether to choose again
    is_provisional: bool = False  # only a CUDA graph's capture has kept it from being measured
    is_miss: bool = False  # it is a server's fallback, and each call of it counts as a miss
    obstacle: str | None = None  # what has ruled out an optional search

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate
