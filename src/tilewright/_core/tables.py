"""Every table that we print has this look."""

import io
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

TEXT_WIDTH = 400


def as_text(rows: Sequence[Mapping[str, str]]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=TEXT_WIDTH, color_system=None, force_jupyter=False)
    console.print(plain_table(rows))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def plain_table(rows: Sequence[Mapping[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        numeric = all(row.get(column, "0").lstrip("-")[:1].isdigit() for row in rows)
        table.add_column(column, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row.get(column, "")) for column in columns))
    return table
