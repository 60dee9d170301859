"""The kinds of item that a workload holds."""

from dataclasses import dataclass, field
from typing import Any

from tilewright._cases.cases import AnyCase
from tilewright._cases.posed import Posed
from tilewright._engines.experts import Batch


@dataclass(frozen=True)
class KernelCall:
    """A recorded call of a user's kernel."""

    recorded: dict[str, Any]
    asked: dict[str, Any] = field(default_factory=dict)
    op = "kernel"
    label = ""

    @property
    def shape(self) -> str:
        return str(self.recorded.get("subject", self.recorded["kernel"]))


Item = AnyCase | Posed | KernelCall | Batch
