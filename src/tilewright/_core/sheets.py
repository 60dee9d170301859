"""These read tables of matrix sizes, as people and spreadsheets save them."""

import csv
import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._core.files import TooLargeError, read_bytes

logger = logging.getLogger("tilewright")

DELIMITERS = ",;\t| "
SIZES = ("m", "n", "k")
SYNONYMS = {"b": "batch", "name": "label", "layer": "label", "operation": "op", "datatype": "dtype"}
SYNONYMS |= {"precision": "dtype", "batchsize": "batch"}
# A data frame writes 4096.0. But 4.000 may mean 4 or 4000.
WHOLE = re.compile(r"\+?([0-9]{1,18})([.,]00?)?")
# Read only if it has every digit: a spreadsheet rounds 4096 to 4.1E+03.
SCIENTIFIC = re.compile(r"([0-9])[.,]([0-9]{1,20})[eE]\+?([0-9]{1,2})")
THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
TOTAL = re.compile(r"(grand |sub-?)?totals?|sum|summe|gesamt|all", re.IGNORECASE)

Row = tuple[int, dict[str, str]]  # its number, and its cells by column


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        return decode(read_bytes(path, limit_bytes))
    except OSError as error:
        raise ArgumentError(f"cannot be read: {error.strerror}") from None
    except TooLargeError as error:
        raise ArgumentError(str(error)) from None


def decode(content: bytes) -> str:
    """What must be understood is ASCII, so a title in some other encoding does no harm."""
    return content.decode(json.detect_encoding(content), "replace")


def column(heading: str) -> str:
    name = re.sub(r"[\s_#\ufeff-]", "", heading.lower())
    return SYNONYMS.get(name, name)


def rows(text: str, columns: Collection[str], required: Iterable[str] = ()) -> Iterator[Row]:
    """Whatever is above the header is passed over. `columns` are the headings that will be read."""
    lines, known = re.split(r"(?<=\n)|(?<=\r)(?!\n)", text), {*map(column, columns)}
    start, delimiter = _find_header(lines, known)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = [*map(column, next(reader))]
        for name in columns:
            if header.count(column(name)) > 1:
                raise ArgumentError(f"row {start + 1} has two columns named {name}")
        if missing := [name for name in required if column(name) not in header]:
            raise ArgumentError(f"row {start + 1} has no column named {missing[0]}")
        totals = Totals()
        for cells in reader:
            number, is_header = start + reader.line_num, [*map(column, cells)] == header
            if is_header or not "".join(cells).strip() or cells[0].startswith("# "):
                continue
            row = dict(zip(header, map(str.strip, cells), strict=False))
            if totals.skips(number, row, cells):
                continue
            if "".join(cells[len(header) :]).strip():
                raise ArgumentError(
                    f"row {number} has more cells than the header; write 4096, not 4,096"
                )
            yield number, row
    except csv.Error as error:
        raise ArgumentError(f"row {start + reader.line_num}: {error}") from None


class Totals:
    """It finds the rows that add up those above them. A layer may be called "sum" too."""

    def __init__(self) -> None:
        self._of_all, self._of_section = [0] * len(SIZES), [0] * len(SIZES)

    def skips(self, number: int, row: Mapping[str, str], cells: Iterable[Any]) -> bool:
        """This must be asked of each row in turn."""
        label = next((c for c in map(str, cells) if TOTAL.fullmatch(c.strip(" :"))), None)
        sizes = [_whole(row.get(name, "")) for name in SIZES]
        if label and (not all(sizes) or sizes in (self._of_all, self._of_section)):
            logger.warning("skipping row %d, %r, as a total of other rows", number, label.strip())
            self._of_section = [0] * len(SIZES)
            return True
        for sums in (self._of_all, self._of_section):
            sums[:] = map(sum, zip(sums, sizes, strict=True))
        return False


def size(name: str, row: Mapping[str, str]) -> int:
    if not (text := row.get(column(name))):
        raise ArgumentError(f"{name} is missing")
    if not (value := _whole(text)):
        raise ArgumentError(f"{name} must be a positive number in plain digits, not {text[:40]!r}")
    return value


def quantity(name: str, row: Mapping[str, str]) -> float:
    """The number must be positive, and may have a decimal point or comma."""
    if not (text := row.get(column(name))):
        raise ArgumentError(f"{name} is missing")
    if THOUSANDS.fullmatch(text):
        readings = f"{text.replace(',', '.')} or {text.replace(',', '')}"
        raise ArgumentError(f"{name} is {text!r}, which is ambiguous; write {readings}")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ArgumentError(f"{name} must be a positive number, not {text[:40]!r}")
    return value


def _whole(text: str) -> int:
    """Anything but a whole number gives zero."""
    if (power := SCIENTIFIC.fullmatch(text)) and len(power[2]) >= int(power[3]):
        text = f"{Decimal(f'{power[1]}.{power[2]}e{power[3]}').normalize():f}"
    return int(match[1]) if (match := WHOLE.fullmatch(text)) else 0


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """A title may name the three as well, so only the last before the first number counts."""
    found = None
    for index, line in enumerate(lines):
        if delimiter := _delimiter(line, known):
            found = index, delimiter
        elif found and re.search(r"\d", line):
            break
    if found is None:
        raise ArgumentError("it is neither JSON nor a table with columns M, N and K")
    return found


def _delimiter(line: str, known: set[str]) -> str | None:
    """The result is None unless the line is a header."""
    for delimiter in DELIMITERS if set(SIZES) <= set(line.lower()) else "":
        names = {column(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}
        if names >= set(SIZES) and (delimiter != " " or names <= known):
            return delimiter
    return None
