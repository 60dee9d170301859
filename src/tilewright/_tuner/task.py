"""What the tuner needs from an op."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from tilewright._core.device import Device
from tilewright._core.launch import Plan
from tilewright._core.ranking import Estimate
from tilewright._core.trial import Candidate
from tilewright._core.work import Work
from tilewright._gpu.timer import Run


class Rig(Protocol):
    """Inputs and an output to try candidates on. The caller's data is never written."""

    def bind(self, candidate: Candidate) -> Run: ...

    def check(self, run: Run) -> str | None:
        """Says what is wrong with the result, if anything."""


class Task(Protocol):
    """One problem of one op on one device. `str` of it is for messages."""

    device: Device
    times_sole_candidate: bool  # or else takes it, in any mode, and stores nothing

    def key(self) -> dict[str, Any]:
        """As JSON, all that the op needs to match before a choice is reused."""

    def must_repeat(self) -> bool:
        """Whether PyTorch has been asked for the same bits in every run, so that no time counts."""

    def bucket(self, varying: str) -> "Task":
        """What is tuned in its stead if the sizes of those axes vary; or the task itself."""

    def rank(self, backends: tuple[str, ...], effort: str) -> Sequence[Estimate]:
        """Every candidate that can run the problem, the likeliest winner first."""

    def plan(self, candidate: Candidate) -> Plan:
        """The kernels that a candidate launches; none for a PyTorch call."""

    def count_helpers(self) -> int:
        """The most kernels that candidates may compile beside their own, such as a copy."""

    def rig(self, where: torch.device) -> Rig: ...

    def work(self, candidates: Sequence[Candidate]) -> Work:
        """What the model prices, for candidates that are kernels of ours."""

    def rejected(self, effort: str) -> dict[Candidate, str]:
        """What the space leaves out, with the rule that each breaks."""

    def summary(self, candidate: Candidate) -> str:
        """Short enough for a table."""
