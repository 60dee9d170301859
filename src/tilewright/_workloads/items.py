"""What a workload holds beside the cases that a person can name."""

from dataclasses import dataclass, field
from typing import Any

from tilewright._bench.cases import AnyCase
from tilewright._core.device import Device
from tilewright.ops._conv.problem import Conv
from tilewright.ops._inspection import task_for_problem
from tilewright.ops._matmul.problem import Matmul


@dataclass(frozen=True)
class Posed:
    """A problem of any op, exactly as a call poses it."""

    op: str
    posed: Matmul | Conv
    label: str = ""
    asked: dict[str, Any] = field(default_factory=dict)  # the settings that its program gave
    is_compared: bool = False  # with another, so that even a sole candidate needs a time

    @property
    def shape(self) -> str:
        return str(self.posed)

    def problem(self) -> Matmul | Conv:
        return self.posed

    def task(self, device: Device) -> Any:
        task = task_for_problem(self.op, self.posed, device)
        task.times_sole_candidate |= self.is_compared
        return task


@dataclass(frozen=True)
class KernelCall:
    """A call of someone's autotuned kernel."""

    transcript: dict[str, Any]
    asked: dict[str, Any] = field(default_factory=dict)
    op = "kernel"
    label = ""

    @property
    def shape(self) -> str:
        return str(self.transcript.get("subject", self.transcript["kernel"]))


Item = AnyCase | Posed | KernelCall
