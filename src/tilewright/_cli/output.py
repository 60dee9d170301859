"""Tables, progress and the options that several commands share."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Effort = Annotated[str | None, typer.Option(help="quick, default or exhaustive.")]
StoreFolder = Annotated[Path | None, typer.Option(help="The folder of tuning results.")]

UNLIMITED_WIDTH = 400


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_table(title: str, rows: Sequence[Mapping[str, str]], note: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        numeric = all(row.get(column, "0").lstrip("-")[:1].isdigit() for row in rows)
        table.add_column(column, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row.get(column, "")) for column in columns))
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = UNLIMITED_WIDTH
    console.print(title, style="bold")
    console.print(table)
    console.print(note + "\n" if note else "")


def with_progress(items: Iterable[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    columns = (TextColumn(description), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    ) as progress:
        yield from progress.track(items)
