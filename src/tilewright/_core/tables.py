"""Every table that we print has this look."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def plain_table(rows: Sequence[Mapping[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        numeric = all(row.get(column, "0").lstrip("-")[:1].isdigit() for row in rows)
        table.add_column(column, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row.get(column, "")) for column in columns))
    return table
