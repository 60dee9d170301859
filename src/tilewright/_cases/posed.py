"""A problem of any op, exactly as a call poses it."""

from dataclasses import dataclass, field
from typing import Any

from tilewright._core.device import Device
from tilewright._core.problem import Problem
from tilewright.ops._framework.registry import task_for_problem


@dataclass(frozen=True)
class Posed:
    op: str
    posed: Problem
    label: str = ""
    asked: dict[str, Any] = field(default_factory=dict)  # the settings that its program gave
    is_compared: bool = False  # with another, so that even a sole candidate needs a time

    @property
    def shape(self) -> str:
        return str(self.posed)

    def problem(self) -> Problem:
        return self.posed

    def task(self, device: Device) -> Any:
        task = task_for_problem(self.op, self.posed, device)
        task.times_sole_candidate |= self.is_compared
        return task
