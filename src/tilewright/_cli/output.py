"""The commands print their tables and progress through these."""

import json
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilewright._core.tables import plain_table

T = TypeVar("T")

Row = dict[str, Any]

UNLIMITED_WIDTH = 400


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_table(title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> None:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH
    console.print(title, style="bold")
    console.print(plain_table(rows))
    console.print(note + "\n" if note else "")


def print_long_table(rows: Sequence[Mapping[str, str]], note: str) -> None:
    """Rich takes a second for each 500 rows."""
    lines = [list(rows[0]), *([*map(printable, row.values())] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(note)


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def with_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    console = Console(stderr=True)
    columns = (TextColumn(description), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    ) as progress:
        yield from progress.track(items, total)


def speed_summaries(rows: list[Row]) -> dict[str, Row]:
    speeds = {key: [row[key] for row in rows] for key in rows[0] if key.endswith("_speed")}
    return {
        label: {key: reduce(values) for key, values in speeds.items()}
        for label, reduce in (("geomean", geometric_mean), ("worst", min))
        if speeds
    }


def cells(row: Row) -> dict[str, str]:
    """A key's ending says how to show its value."""
    shown = {}
    for key, value in row.items():
        heading = key.removesuffix("_speed").replace("_", " ")
        if key.endswith("_speed"):
            shown[heading] = f"{value:.3f}x"
        elif key.endswith("_error"):
            shown[heading] = f"{value:.1%}"
        else:
            shown[heading] = f"{value:.2f}" if isinstance(value, float) else str(value)
    return shown
