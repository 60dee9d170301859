"""Shapes in rows, as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tilewright._bench.cases import Case
from tilewright._bench.names import parse_dtype
from tilewright._core.errors import ArgumentError
from tilewright._workloads.options import Options

DELIMITERS = ",;\t| "
SIZES = ("m", "n", "k")
COLUMNS = (*SIZES, "batch", "op", "dtype", "layout", "activation", "label")
SYNONYMS = {"b": "batch", "name": "label", "layer": "label", "operation": "op", "datatype": "dtype"}
SYNONYMS |= {"precision": "dtype", "batchsize": "batch"}
OPS = {"matmul": "mm", "gemm": "mm"}
# A data frame writes 4096.0. But 4.000 may mean 4 or 4000.
WHOLE = re.compile(r"\+?([0-9]{1,18})([.,]00?)?")
# Read only if it has every digit: a spreadsheet rounds 4096 to 4.1E+03.
SCIENTIFIC = re.compile(r"([0-9])[.,]([0-9]{1,20})[eE]\+?([0-9]{1,2})")


def table_rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each with its row number. Whatever is above the header is passed over."""
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", text)
    start, delimiter = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = [*map(_column, next(reader))]
        for name in COLUMNS:
            if header.count(name) > 1:
                raise ArgumentError(f"row {start + 1} has two columns named {name}")
        for cells in reader:
            number, is_header = start + reader.line_num, [*map(_column, cells)] == header
            if is_header or not "".join(cells).strip() or cells[0].startswith("# "):
                continue
            if "".join(cells[len(header) :]).strip():
                raise ArgumentError(
                    f"row {number} has more cells than the header; write 4096, not 4,096"
                )
            yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ArgumentError(f"row {start + reader.line_num}: {error}") from None


def case(row: dict[str, Any], options: Options) -> Case:
    cells = {_column(name): "" if v is None else str(v).strip() for name, v in row.items()}
    if sum(_column(name) in COLUMNS for name in row) > len(cells.keys() & COLUMNS):
        raise ArgumentError("it gives a column twice")
    sizes = [_size(name.upper(), cells.get(name, "")) for name in SIZES]
    batch = _size("batch", cells["batch"]) if cells.get("batch") else None
    words = {name: text.lower() for name, text in cells.items()}
    op = re.sub(r"^(torch|aten)(\.|::)", "", words.get("op", ""))
    op = OPS.get(op, op) or ("mm" if batch in (None, 1) else "bmm")
    if (
        op == "conv2d"
        or (op == "bmm" and batch is None)
        or (op != "bmm" and batch not in (None, 1))
    ):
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


def _column(heading: str) -> str:
    name = re.sub(r"[\s_#\ufeff-]", "", heading.lower())
    return SYNONYMS.get(name, name)


def _find_header(lines: list[str]) -> tuple[int, str]:
    """A title may name the three as well, so only the last before the first number counts."""
    found = None
    for index, line in enumerate(lines):
        if found and re.search(r"\d", line) and not _delimiter(line):
            break
        if delimiter := _delimiter(line):
            found = index, delimiter
    if found is None:
        raise ArgumentError("it is neither JSON nor a table with columns M, N and K")
    return found


def _delimiter(line: str) -> str | None:
    """Of a header."""
    for delimiter in DELIMITERS if set(SIZES) <= set(line.lower()) else "":
        names = {_column(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}
        if names >= set(SIZES) and (delimiter != " " or names <= set(COLUMNS)):
            return delimiter
    return None


def _size(name: str, text: str) -> int:
    if not text:
        raise ArgumentError(f"{name} is missing")
    if (power := SCIENTIFIC.fullmatch(text)) and len(power[2]) >= int(power[3]):
        text = f"{Decimal(f'{power[1]}.{power[2]}e{power[3]}').normalize():f}"
    if not (match := WHOLE.fullmatch(text)) or not int(match[1]):
        raise ArgumentError(f"{name} must be a positive number in plain digits, not {text[:40]!r}")
    return int(match[1])
