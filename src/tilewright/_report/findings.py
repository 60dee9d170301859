"""A `Finding` is what the report says of one result."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from tilewright._core.device import Device, described_by
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import Price, roofline_us
from tilewright._core.search.search import SAMPLE_OVERHEAD_US
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import UNREADABLE, card_name
from tilewright._core.trial import Status, Trial
from tilewright._explain.search import Search, search_of
from tilewright.ops._framework.registry import problem_of, subject_of, summary_of, task_for_problem


@dataclass
class Finding:
    subject: str
    card: str
    choice: str
    time_us: float
    torch_us: float | None
    speeds: list[float]  # of each timed config, against the fastest
    compile_s: float
    timing_s: float
    rejections: Counter[tuple[str, str]]  # by status and reason
    is_disputed: bool
    search: Search | None  # for a user's kernel
    # The rest is known only for an op of this release.
    device: Device | None = None
    precision: str = ""
    flops: float = 0
    dram_bytes: float = 0
    roofline_share: float | None = None
    predicted_and_measured_us: list[tuple[float, float]] = field(default_factory=list)

    @property
    def speed(self) -> float | None:
        return self.torch_us and self.torch_us / self.time_us


def findings(entries: Iterable[Entry]) -> list[Finding]:
    compilations: set[tuple[object, ...]] = set()
    found = [_finding(entry, entry.best, compilations) for entry in entries if entry.best]
    return sorted(found, key=_place)


def _place(finding: Finding) -> tuple[object, ...]:
    """The ops come first, with a weight's token counts together."""
    name, _, rest = finding.subject.partition(" ")
    sizes = [int(size) for size in re.findall(r"[0-9]{1,18}", rest.partition(" ")[0])]
    return finding.card, finding.device is None, name, sizes[::-1], rest


def _finding(entry: Entry, best: Trial, counted: set[tuple[object, ...]]) -> Finding:
    trials = entry.trials.values()
    timed = [trial for trial in trials if trial.status is Status.OK]
    fastest_us = min(trial.time_us for trial in timed)
    # Each trial that runs a binary holds that binary's compile time, in any problem.
    compilations = {(t.compile_s, t.resources, entry.key.get("kernel")) for t in trials} - counted
    counted |= compilations
    finding = Finding(
        subject_of(entry.key),
        card_name(entry.key),
        summary_of(entry.key, best.candidate),
        best.time_us,
        entry.torch_us,
        sorted(fastest_us / trial.time_us for trial in timed),
        sum(compile_s for compile_s, *_ in compilations),
        sum(us + SAMPLE_OVERHEAD_US for trial in trials for us in trial.samples_us) / 1e6,
        Counter((t.status.value, t.reason) for t in trials if t.status is not Status.OK),
        bool(entry.disputed),
        search_of(entry),
    )
    if search := finding.search:
        finding.roofline_share = max(search.bandwidth_share or 0, search.math_share or 0) or None
    with suppress(*UNREADABLE, AttributeError, ArithmeticError, IndexError):
        _add_model(finding, entry, [t for t in timed if t.candidate.backend == "triton"])
    return finding


def _add_model(finding: Finding, entry: Entry, ours: list[Trial]) -> None:
    op = entry.key["op"]
    problem, device = problem_of(op, entry.key["problem"]), described_by(entry.key["device"])
    floor_us = roofline_us(problem.flops, problem.touched_bytes, problem.precision, device)
    finding.flops, finding.dram_bytes = problem.flops, problem.touched_bytes
    finding.device, finding.precision = device, problem.precision
    finding.roofline_share = floor_us / finding.time_us
    if ours and (work := task_for_problem(op, problem, device).work([t.candidate for t in ours])):
        predicted_us = map(float, Price(work, device, constants_for(device)).time_us)
        measured_us = (trial.time_us for trial in ours)
        finding.predicted_and_measured_us = list(zip(predicted_us, measured_us, strict=True))
