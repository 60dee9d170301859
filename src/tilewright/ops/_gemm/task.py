"""The task of a tiled product: its candidates are a table of configs, which the model prices."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.launch import Plan
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import Price
from tilewright._core.model.work import Work
from tilewright._core.search.ranking import Estimate, Ranking
from tilewright._core.search.space import Space, Table
from tilewright._core.trial import Candidate
from tilewright._tuner.task import P, Task
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.plan import OUT, Planner

SCHEDULE = ("group_m", "split", "tail")  # knobs that reach a kernel at run time


class TiledTask(Task[P]):
    output_slots = (OUT,)
    # An op gives these four functions.
    space_of: Callable[[P, Device, str], Space[Any]]  # for an effort
    rules_of: Callable[[Any, P, Device], Mapping[str, Column]]  # for configs as columns
    work_of: Callable[[Any, P, Device], Work]  # for configs as columns
    planner: Callable[[P, Any, Device], Planner]  # for one config
    config_type: type[Config] = Config

    def space(self, effort: str) -> Space[Any]:
        return self.space_of(self.problem, self.device, effort)

    def make_plan(self, problem: P, config: Any) -> Plan:
        return self.planner(problem, config, self.device).plan()

    def kernels(self, effort: str) -> Ranking:
        return self.priced(self.space(effort).table)

    def count_kernels(self, effort: str) -> int:
        return len(self.space(effort).table)

    def admits_kernel(self, candidate: Candidate) -> bool:
        return bool(self._valid([candidate]))

    def price_kernels(self, candidates: Collection[Candidate]) -> Ranking:
        return self.priced(self._valid(candidates))

    def kernels_like(self, candidates: Collection[Candidate], effort: str) -> Ranking:
        binaries, offered = self._parsed(candidates), self.space(effort).table
        return self.priced(offered.where(offered.matches(binaries, ignoring=SCHEDULE)))

    def priced(self, configs: Table[Any]) -> Ranking:
        if not configs:
            return Ranking.of({})
        work = self.work_of(configs.columns, self.problem, self.device)
        times_us = Price(work, self.device, constants_for(self.device)).time_us
        handicaps = np.broadcast_to(self.handicaps(work), len(configs))
        return Ranking(
            times_us, lambda i: estimate_of(configs[i], float(times_us[i]), float(handicaps[i]))
        )

    def handicaps(self, work: Work) -> Column:
        return 1.0

    def plan_for(self, problem: P, candidate: Candidate) -> Plan:
        return self.make_plan(problem, self.config_type.of(candidate))

    def work(self, candidates: Sequence[Candidate]) -> Work:
        kind = self.config_type
        configs = Table.of(kind, map(kind.of, candidates))
        return self.work_of(configs.columns, self.problem, self.device)

    def rejected(self, effort: str) -> dict[Candidate, str]:
        return {config.candidate(): rule for config, rule in self.space(effort).rejected.items()}

    def count_helpers(self) -> int:
        return len(self._packed())

    def _valid(self, candidates: Collection[Candidate]) -> Table[Any]:
        configs = self._parsed(candidates)
        return Space(configs, self.rules_of(configs.columns, self.problem, self.device)).table

    def _parsed(self, candidates: Collection[Candidate]) -> Table[Any]:
        """Read stored candidates. One whose family or knobs this op lacks is left out."""
        kind = self.config_type
        return Table.of(kind, (kind.of(c) for c in candidates if kind.can_read(c)))

    def _packed(self) -> list[str]:
        """Name the inputs that some candidate copies."""
        offered = self.space("default").table.columns
        return [name for name in ("a", "b") if getattr(offered, f"pack_{name}").any()]


def estimate_of(c: Config, time_us: float, handicap: float = 1.0) -> Estimate:
    binary = c._replace(**dict.fromkeys(SCHEDULE, 0))
    return Estimate(c.candidate(), time_us, binary, c.family.tile_name(c), handicap)
