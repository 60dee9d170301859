"""`tilewright check` runs a program, and fails if a config is wrong or a kernel has slowed down."""

import math
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from tilewright._cli.cache import existing_source
from tilewright._cli.output import counted, print_json, printable
from tilewright._cli.run import IsModule, Program, with_our_tuner
from tilewright._core.errors import ArgumentError
from tilewright._core.search.search import SCATTER_US, working
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import Store, call_of, card_name
from tilewright._core.store.journal import Journal
from tilewright._core.trial import HUNG, Status, Trial, config_name

SLOWER_PERCENT = 5.0


@dataclass(frozen=True)
class Line:
    kind: str
    kernel: str
    config: str
    detail: str

    @property
    def is_fault(self) -> bool:
        return self.kind != "note"

    def __str__(self) -> str:
        return printable(
            ": ".join(filter(None, (self.kind, self.kernel, self.config, self.detail)))
        )


def check(
    program: Program,
    module: IsModule = False,
    against: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="Also fail if a kernel is slower than it was there."),
    ] = None,
    slower: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help=f"How much slower fails: {SLOWER_PERCENT:g} if unset."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, and send the program's output to stderr.")
    ] = False,
) -> None:
    """Run a program, and try every config of every tuned kernel that it launches.

    The exit status is 1 if one is wrong, disputed, crashes or hangs.
    """
    if slower is not None and against is None:
        raise ArgumentError("--slower needs --against, to say what it is slower than")
    if slower is not None and not 0 <= slower < math.inf:
        raise ArgumentError(f"--slower must be a percentage of 0 or more, not {slower}")
    baselines = _by_kernel(against) if against else {}
    status, audits = _run(program, module, stdout=2 if as_json else None)
    lines = [line for entry in audits for line in _findings(entry)]
    compared = 0
    for entry in audits if against else ():
        before_us = _baseline_us(entry, baselines.get(entry.key["kernel"], []))
        compared += before_us is not None
        lines += _speed(entry, before_us, SLOWER_PERCENT if slower is None else slower)
    if status:
        lines.append(Line("failed", program[0], "", f"it ended with status {status}"))
    lines = sorted(dict.fromkeys(lines), key=lambda line: line.is_fault)  # ranks repeat each other
    _print(lines, audits, compared if against else None, as_json)
    if any(line.is_fault for line in lines):
        raise typer.Exit(1)
    if not audits:
        raise ArgumentError(f"{program[0]} launched no tuned kernel, so nothing was checked")
    if against and not compared:
        card = card_name(audits[0].key)
        raise ArgumentError(f"{against} has none of these calls on {card}, so no time was compared")


def _run(program: list[str], module: bool, stdout: int | None) -> tuple[int, list[Entry]]:
    """Give the program's exit status, and an entry for each call that it has had checked."""
    command, environment = with_our_tuner(program, module)
    with TemporaryDirectory(prefix="tilewright-check-") as folder:
        environment |= {"TILEWRIGHT_CHECK": folder, "TILEWRIGHT_EXPLORE": "0"}
        try:
            status = subprocess.run(command, env=environment, stdout=stdout).returncode
        except OSError as error:
            raise ArgumentError(f"cannot run {command[0]}: {error.strerror}") from None
        audits = []
        for store in map(Store, sorted(Path(folder).iterdir())):
            for entry in store.entries():
                died_in = Journal(store.path(entry.key)).recover()
                audits.append(replace(entry, trials=entry.trials | died_in))
    return status, [entry for entry in audits if entry.trials]


def _findings(entry: Entry) -> Iterator[Line]:
    call = call_of(entry.key)
    for trial in entry.trials.values():
        if kind := _kind_of(trial):
            cause = trial.reason.strip().rpartition("\n")[2]
            detail = f"it does not compile: {cause}" if kind == "note" else cause
            yield Line(kind, call, config_name(trial.candidate), detail)


def _kind_of(trial: Trial) -> str | None:
    """Name what is amiss with a config. One that is too big for the card is nothing unusual."""
    if trial.status in (Status.FATAL, Status.LAUNCH_ERROR):
        return "hangs" if trial.reason.startswith(HUNG) else "crashes"
    if trial.agrees is False:
        return "disputed"
    return {Status.WRONG: "wrong", Status.COMPILE_ERROR: "note"}.get(trial.status)


def _by_kernel(source: Path) -> dict[str, list[Entry]]:
    found = defaultdict(list)
    is_replaced = catalogue.replaced_in(existing_source(source))
    for entry in catalogue.entries(source):
        if entry.key.get("op") == "kernel" and not is_replaced(entry):
            found[str(entry.key.get("kernel"))].append(entry)
    return found


def _baseline_us(audited: Entry, stored: list[Entry]) -> float | None:
    """Find the time that the same call took on the same card, whatever its code or Triton was."""
    times_us = []
    for entry in stored:
        if entry.best and _is_same_call(audited, entry):
            if "explored" in entry.key:  # an invented winner counts once it is on the list
                times_us += [entry.trials[c].time_us for c in working(audited.trials, entry.trials)]
            else:
                times_us.append(entry.best.time_us)
    return min(times_us, default=None)


def _is_same_call(ours: Entry, theirs: Entry) -> bool:
    if any(ours.key.get(name) != theirs.key.get(name) for name in ("device", "bitwise")):
        return False
    if set(ours.key["dtypes"].values()) != set(dict(theirs.key.get("dtypes") or {}).values()):
        return False
    if ours.timed_call and theirs.timed_call:  # calls of many sizes may share a key
        mine, other = ours.timed_call, theirs.timed_call
        return (mine.arguments, mine.largest_bytes) == (other.arguments, other.largest_bytes)
    return bool(ours.key["arguments"] == theirs.key.get("arguments"))


def _speed(entry: Entry, before_us: float | None, percent: float) -> Iterator[Line]:
    best, call = entry.best, call_of(entry.key)
    if best is None:
        return
    if before_us is None:
        yield Line("note", call, "", "the bundle has no time for this call on this card")
    elif best.time_us > max(before_us * (1 + percent / 100), before_us + SCATTER_US):
        times = f"{best.time_us:.1f} us, and {before_us:.1f} us in the bundle"
        detail = f"{times} (+{best.time_us / before_us - 1:.1%})"
        yield Line("slower", call, config_name(best.candidate), detail)


def _print(lines: list[Line], audits: list[Entry], compared: int | None, as_json: bool) -> None:
    configs = sum(len(entry.trials) for entry in audits)
    if as_json:
        totals = {"calls": len(audits), "configs": configs, "compared": compared}
        print_json(totals | {"lines": [asdict(line) for line in lines]})
        return
    for line in lines:
        print(line)
    faults = sum(line.is_fault for line in lines)
    tried = f"{counted(configs, 'config')} in {counted(len(audits), 'call')}"
    timed = "" if compared is None else f", and compared {counted(compared, 'time')}"
    print(f"Checked {tried}{timed}: {counted(faults, 'fault')}.")
