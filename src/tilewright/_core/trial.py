"""A `Trial` is what became of trying a `Candidate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import fmean
from typing import Any

from tilewright._core.errors import NoKernelError
from tilewright._core.launch import Resources


@dataclass(frozen=True, order=True)
class Candidate:
    """A candidate is an implementation and its parameters."""

    backend: str
    family: str
    params: tuple[tuple[str, Any], ...] = ()  # JSON scalars, sorted by name

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.params)])


def config_name(candidate: Candidate) -> str:
    """Name a candidate, without the family that all of a user's configs have."""
    return str(candidate).removeprefix("config ")


class Status(str, Enum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    TOO_BIG = "too_big"
    LAUNCH_ERROR = "launch_error"
    WRONG = "wrong"
    FATAL = "fatal"  # hung, or brought CUDA or the process down
    SKIPPED = "skipped"  # not timed, and not found at fault


# Any other failure may have been the machine's (a full disk, no memory), so it is tried again.
CONDEMNED = (Status.WRONG, Status.FATAL)

HUNG = "still running after"  # starts the reason of a fatal trial that was ended for its time


class CandidateError(NoKernelError):
    """This candidate cannot be used; others may be."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class PatchError(CandidateError):
    """The compilation has failed through a patch of ours, so the kernel itself may be sound."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.COMPILE_ERROR, reason)


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    status: Status = Status.OK
    reason: str = ""
    samples_us: tuple[float, ...] = ()
    compile_s: float = 0.0
    resources: Resources | None = None
    agrees: bool | None = None  # a user's config: with the winner's result, if they were compared
    changes_tile: bool = False  # an invented config: so it is trusted only at the sizes checked

    @property
    def time_us(self) -> float:
        return typical(self.samples_us)


def typical(samples: Sequence[float]) -> float:
    """The typical time is the mean without the outer tenths.

    Event times fall into two clusters about 0.7 us apart, and a median would jump between them.
    """
    if len(samples) <= 2:
        return min(samples)  # disturbances only ever add time
    cut = max(len(samples) // 10, 1)
    return fmean(sorted(samples)[cut:-cut])
