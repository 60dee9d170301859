"""Each row of a list of shapes names a problem."""

import re
from collections.abc import Mapping
from typing import Any

from tilewright._cases.cases import Case
from tilewright._cases.conv_cases import CONVOLUTIONS
from tilewright._cases.names import parse_dtype
from tilewright._cases.options import Options
from tilewright._core import sheets
from tilewright._core.errors import ArgumentError

COLUMNS = (*sheets.SIZES, "batch", "op", "dtype", "layout", "activation", "label")
OPS = {"matmul": "mm", "gemm": "mm"}


def as_cells(row: Mapping[str, Any]) -> dict[str, str]:
    """An object of JSON is read as a table's row."""
    cells = {sheets.column(name): "" if v is None else str(v).strip() for name, v in row.items()}
    if sum(sheets.column(name) in COLUMNS for name in row) > len(cells.keys() & COLUMNS):
        raise ArgumentError("it gives a column twice")
    return cells


def case(cells: Mapping[str, str], options: Options) -> Case:
    sizes = [sheets.size(name, cells) for name in "MNK"]
    batch = sheets.size("batch", cells) if cells.get("batch") else None
    words = {name: text.lower() for name, text in cells.items()}
    op = re.sub(r"^(torch|aten)(\.|::)", "", words.get("op", ""))
    op = OPS.get(op, op) or ("mm" if batch in (None, 1) else "bmm")
    if op in CONVOLUTIONS or (batch is None if op == "bmm" else batch not in (None, 1)):
        raise ArgumentError("op must be mm, addmm or linear; or bmm, which alone takes a batch")
    activation = words.get("activation") or (options.activation if op == "linear" else None)
    return Case(
        op,
        (batch, *sizes) if op == "bmm" and batch else tuple(sizes),
        parse_dtype(words.get("dtype") or options.dtype or "bf16"),
        words.get("layout") or (options.layout or "nt").lower(),
        None if activation == "none" else activation,
        cells.get("label", ""),
    )
