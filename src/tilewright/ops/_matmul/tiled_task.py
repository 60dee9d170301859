"""What the tuner needs from any op whose kernels are tiled as a matmul's are."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from tilewright._core.calibration import constants_for
from tilewright._core.device import Device
from tilewright._core.launch import Plan
from tilewright._core.model import Price
from tilewright._core.ranking import Estimate, Ranking
from tilewright._core.space import Space, Table
from tilewright._core.trial import Candidate
from tilewright._core.work import Work
from tilewright._torch.switches import is_deterministic
from tilewright.ops._matmul.config import POINTER_FAMILIES, Config, summary
from tilewright.ops._matmul.problem import KEYED_IF_SET

OPS = Path(__file__).parents[1]
OTHER_SOURCES = {
    "matmul": ["_triton/gluon.py"],
    "conv": ["_triton/im2col.py", "ops/_conv/packing.py"],
}
# Sources that compile to the same instructions as a released one keep its digest and results.
RELEASED_DIGESTS = {"4d4c5f04681bf8eb": "fac87d743b5f0ece"}


class Problem(Protocol):
    """A frozen dataclass."""

    def canonical(self) -> Any: ...

    def bucketed(self, varying: str) -> Any: ...


P = TypeVar("P", bound=Problem)
T = TypeVar("T", bound="TiledTask[Any]")


class TiledTask(ABC, Generic[P]):
    op: ClassVar[str]  # in the store's keys, and the name of its folder
    times_sole_candidate = False

    def __init__(self, problem: P, device: Device) -> None:
        self.as_given, self.device = problem, device
        self.problem: P = problem.canonical()

    @property
    def config_type(self) -> type[Config]:
        return Config

    @abstractmethod
    def space(self, effort: str) -> Space[Any]: ...

    @abstractmethod
    def describe(self, configs: Any) -> Work:
        """`configs` holds columns."""

    @abstractmethod
    def make_plan(self, problem: P, config: Any) -> Plan: ...

    @abstractmethod
    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        """PyTorch's candidates, with a guess of each one's time."""

    def __str__(self) -> str:
        return str(self.problem)

    def must_repeat(self) -> bool:
        return is_deterministic()

    def key(self) -> dict[str, Any]:
        described: Any = self.problem
        problem = json.loads(json.dumps(asdict(described)))
        for field in fields(described):
            if field.metadata == KEYED_IF_SET and problem[field.name] == field.default:
                del problem[field.name]
        return {"op": self.op, "problem": problem, "source": source_of(self.op)}

    def bucket(self: T, varying: str) -> T:
        task = type(self)(self.problem.bucketed(varying), self.device) if varying else self
        return self if task.problem == self.problem else task

    def rank(self, backends: tuple[str, ...], effort: str) -> Ranking:
        configs, times_us = Table.of(self.config_type, ()), np.empty(0)
        if "triton" in backends and (configs := self.space(effort).table):
            work = self.describe(configs.columns)
            times_us = Price(work, self.device, constants_for(self.device)).time_us
        vendors = self.vendors(has_rivals=len(configs) > 0) if "torch" in backends else {}
        times_us = np.append(times_us, list(vendors.values()))

        def estimate(index: int) -> Estimate:
            time_us = float(times_us[index])
            if index >= len(configs):
                return Estimate(list(vendors)[index - len(configs)], time_us)
            return estimate_of(configs[index], time_us)

        return Ranking(times_us, estimate)

    def work(self, candidates: Sequence[Candidate]) -> Work:
        kind = self.config_type
        return self.describe(Table.of(kind, map(kind.of, candidates)).columns)

    def rejected(self, effort: str) -> dict[Candidate, str]:
        return {config.candidate(): rule for config, rule in self.space(effort).rejected.items()}

    def summary(self, candidate: Candidate) -> str:
        return summary(candidate)

    def plan(self, candidate: Candidate) -> Plan:
        if candidate.backend == "torch":
            return Plan(())
        return self.make_plan(self.problem, self.config_type.of(candidate))

    def count_helpers(self) -> int:
        return len(self._packed())

    def _packed(self) -> list[str]:
        """The inputs that some candidate copies."""
        offered = self.space("default").table.columns
        return [name for name in ("a", "b") if getattr(offered, f"pack_{name}").any()]


def estimate_of(c: Config, time_us: float) -> Estimate:
    binary = c._replace(band=0, split=0, tail=0)
    tile = (c.is_a(*POINTER_FAMILIES), c.block_m, c.block_n)
    return Estimate(c.candidate(), time_us, binary, tile)


def source_of(op: str) -> str:
    return "+".join(map(_source_digest, dict.fromkeys(("matmul", op))))


@cache
def _source_digest(op: str) -> str:
    """Editing a kernel, a helper or the way they are launched makes stored times stale."""
    folder = OPS / f"_{op}"
    files = [*sorted(folder.glob("kernels/*.py")), folder / "plan.py", *folder.glob("config.py")]
    files += [OPS.parent / name for name in OTHER_SOURCES.get(op, ())]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    return RELEASED_DIGESTS.get(digest, digest)
