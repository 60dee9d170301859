"""Counts the launches of explored kernels, for the table that `tilewright run --explore` prints."""

from collections import defaultdict
from dataclasses import dataclass

from rich.console import Console

from tilewright._core.tables import plain_table

WIDTH = 200  # of a table that goes to a log


@dataclass
class Row:
    """The launches that have shared one choice. The times are of one launch, in its search."""

    kernel: str = ""
    text: str = ""  # what has changed
    before_us: float = 0.0  # or 0, if it was not timed
    after_us: float = 0.0
    calls: int = 0


_rows: list[Row] = []


def new_row(kernel: str, text: str) -> Row:
    _rows.append(row := Row(kernel, text))
    return row


def pass_us() -> float:
    """Add up one launch of each kernel that has been explored so far."""
    return sum(row.after_us for row in _rows)


def print_table() -> None:
    """Print a line for each kernel and change on stderr, the longest first, and the total."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in _rows:
        if row.calls:
            groups[row.kernel, row.text].append(row)
    if not groups:
        return
    ranked = sorted(groups.items(), key=lambda group: -_totals_us(group[1])[0])
    lines = [_cells(kernel, text, rows) for (kernel, text), rows in ranked]
    console = Console(stderr=True, highlight=False, markup=False)
    if not console.is_terminal:
        console.width = WIDTH
    console.print("tilewright: explored kernels. Times are one launch's, times the calls.")
    console.print(plain_table([*lines, _cells("total", "", _rows)]))


def _totals_us(rows: list[Row]) -> tuple[float, float]:
    return sum(r.calls * r.before_us for r in rows), sum(r.calls * r.after_us for r in rows)


def _cells(kernel: str, text: str, rows: list[Row]) -> dict[str, str]:
    before_us, after_us = _totals_us(rows)
    return {
        "kernel": kernel,
        "calls": str(sum(row.calls for row in rows)),
        "before": f"{before_us / 1e3:.3f} ms" if before_us else "",
        "after": f"{after_us / 1e3:.3f} ms" if before_us else "",
        "speed": f"{before_us / after_us:.2f}x" if before_us else "",
        "changed": text,
    }
