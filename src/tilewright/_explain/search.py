"""Explains one stored search of a user's kernel, for `explain`, `cache show` and the report."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any

from tilewright._core.device import Device, described_by
from tilewright._core.model.work import resident_programs
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import UNREADABLE, call_of, card_name
from tilewright._core.tables import as_text
from tilewright._core.trial import CONDEMNED, Status, Trial, config_name

SHOWN = 10
# Writes that stay in L2 can pass the card's bandwidth. Far above it, most bytes are never touched.
MAX_BANDWIDTH_SHARE = 1.3
WARPS_PER_SM = {75: 32, 86: 48, 87: 48, 89: 48, 120: 48, 121: 48}  # on others, 64
PROGRAMS_PER_SM = {75: 16, 86: 16, 87: 16, 89: 24, 120: 24, 121: 24}  # on others, 32


@dataclass(frozen=True)
class ConfigResult:
    name: str
    params: dict[str, Any]
    status: str
    reason: str
    time_us: float | None
    registers: int | None = None  # of a thread
    spill_bytes: int | None = None  # of a thread
    smem_bytes: int | None = None
    occupancy: float | None = None  # the share of an SM's warps that its programs can fill

    def resource_cells(self) -> dict[str, str]:
        if self.smem_bytes is None:
            return {}
        return {
            "registers": str(self.registers),
            "spills": f"{self.spill_bytes} B",
            "shared": f"{self.smem_bytes / 1024:.3g} KiB",
            "occupancy": f"{self.occupancy:.0%}" if self.occupancy else "",
        }


@dataclass(frozen=True)
class Search:
    """What one key's search has found."""

    call: str
    device: str
    winner: ConfigResult
    others: tuple[ConfigResult, ...]  # those that work, by time; then the rest
    # For each parameter and each of its values: the best time with it, over the winner's.
    worth: dict[str, dict[Any, float]]
    bandwidth_share: float | None  # if each tensor is read or written once
    math_share: float | None  # of the card's rate for the winner's `tl.dot`s
    is_disputed: bool

    def remarks(self) -> list[str]:
        """Say why the winner won, what each parameter is worth, and how near the limits it is."""
        lines = [self._why()]
        for name, values in self.worth.items():
            own = self.winner.params.get(name)
            others = [f"{v} takes {share - 1:+.0%}" for v, share in values.items() if v != own]
            lines.append(f"Against {name}={own}, the best with {', '.join(others)}.")
        limits = {"the bandwidth": self.bandwidth_share, "the rate for its dots": self.math_share}
        if shares := [f"{share:.0%} of {limit}" for limit, share in limits.items() if share]:
            lines.append(f"It reaches {' and '.join(shares)}.")
        return lines

    def rows(self, top: int = SHOWN) -> list[dict[str, str]]:
        rows = []
        for config in (self.winner, *self.others)[:top]:
            time = f"{config.time_us:.1f} us" if config.time_us else ""
            status = ": ".join(filter(None, (config.status, config.reason.rpartition("\n")[2])))
            cells = {"config": config.name, "time": time, **config.resource_cells()}
            rows.append(cells | {"status": status})
        return rows

    def table(self, top: int = SHOWN) -> str:
        more = len(self.others) + 1 - top
        lines = [f"{self.call} on {self.device}", as_text(self.rows(top))]
        return "\n".join(lines + [f"and {more} more"] * (more > 0) + self.remarks())

    def _why(self) -> str:
        time_us = self.winner.time_us or 0.0
        text = f"{self.winner.name} runs in {time_us:.1f} us"
        times_us = [c.time_us for c in self.others if c.status == Status.OK.value and c.time_us]
        if times_us:
            text += f", and the next config in {times_us[0]:.1f}"
        faulty = [c for c in self.others if Status(c.status) in CONDEMNED]
        if faster := sum((c.time_us or inf) < time_us for c in faulty):
            text += f". Rejected as wrong, though faster: {faster}"
        if self.is_disputed:
            text += ". It is disputed: no majority of the configs shares its result"
        return f"{text}."


def search_of(entry: Entry) -> Search | None:
    """Explain an entry. The result is None for an op's, and for one with no winner."""
    best = entry.best
    if entry.key.get("op") != "kernel" or best is None:
        return None
    with suppress(*UNREADABLE, AttributeError, ArithmeticError):  # a bundle may hold anything
        device = described_by(entry.key["device"])
        others = [trial for trial in entry.trials.values() if trial is not best]
        others.sort(key=lambda t: (t.status is not Status.OK, t.time_us if t.samples_us else inf))
        return Search(
            _subject(entry),
            card_name(entry.key),
            _result(best, device),
            tuple(_result(trial, device) for trial in others),
            _worth(best, others),
            *_shares(entry, best.time_us, device),
            entry.is_disputed(best.candidate),
        )
    return None


def _subject(entry: Entry) -> str:
    explored = entry.key.get("explored", {})
    notes = ["bitwise"] * ("bitwise" in entry.key) + ["a bucket"] * ("bucketed" in entry.key)
    if explored:
        notes.append("its tile checked at one size" if "sizes" in explored else "explored")
    return ", ".join([call_of(entry.key), *notes])


def _result(trial: Trial, device: Device) -> ConfigResult:
    params, used = dict(trial.candidate.params), trial.resources
    time_us = trial.time_us if trial.samples_us else None
    outcome = (config_name(trial.candidate), params, trial.status.value, trial.reason, time_us)
    if used is None:
        return ConfigResult(*outcome)
    occupancy, warps = None, params.get("num_warps")
    if warps and used.registers and device.capability:
        most = WARPS_PER_SM.get(device.capability, 64)
        fitting = float(resident_programs(warps, used.smem_bytes, used.registers, device))
        programs = min(fitting, most // warps, PROGRAMS_PER_SM.get(device.capability, 32))
        occupancy = programs * warps / most
    return ConfigResult(*outcome, used.registers, used.spill_bytes, used.smem_bytes, occupancy)


def _worth(best: Trial, others: list[Trial]) -> dict[str, dict[Any, float]]:
    """`others` come fastest first, so the first with a value is the best with it."""
    timed = [best, *(t for t in others if t.status is Status.OK and t.agrees is not False)]
    names = sorted({name for trial in timed for name, _ in trial.candidate.params})
    worth: dict[str, dict[Any, float]] = defaultdict(dict)
    for trial in timed:
        for name in names:
            value = dict(trial.candidate.params).get(name)
            worth[name].setdefault(value, trial.time_us / best.time_us)
    return {name: values for name, values in worth.items() if len(values) > 1}


def _shares(entry: Entry, time_us: float, device: Device) -> tuple[float | None, float | None]:
    call = entry.timed_call
    if call is None:
        return None, None
    bandwidth = call.moved_bytes / device.dram_bytes_per_us / time_us
    math_us = sum(count / device.peak_flops_per_us(kind) for kind, count in call.flops.items())
    return bandwidth if 0 < bandwidth <= MAX_BANDWIDTH_SHARE else None, math_us / time_us or None
