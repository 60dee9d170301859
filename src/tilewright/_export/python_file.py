"""Writes a Python file of tuned configs, which a library can commit and run with no tilewright."""

import ast
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._core.files import exclusively, read_bytes
from tilewright._core.store.folder import UNREADABLE, write_whole
from tilewright._export.selection import Kernel, Row, keywords_of

MAX_BYTES = 2**24
WIDTH = 100
INDENT = "    "
COMPILER_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "ptx_options"}
COMPILER_OPTIONS |= {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}

Table = dict[str, Any]


def write(kernels: list[Kernel], target: Path) -> None:
    """Write the file. One that is there keeps its other kernels, and its other cards."""
    target = target.resolve()  # or the rename would replace a link
    template = (files(__package__) / "tuned.py.in").read_text("utf-8")
    with exclusively(target):
        cards, tables = _read(target) if target.exists() and target.stat().st_size else ({}, {})
        for kernel in kernels:
            cards |= {row.card: row.arch for row in kernel.rows}
            table = _table(kernel)
            tables[kernel.name] = _joined(kernel.name, tables.get(kernel.name, table), table)
        lines = [*_lines("CARDS = ", _sorted(cards), ""), ""]
        lines += _lines("KERNELS = ", _sorted(tables), "")
        write_whole(target, template.replace("{tables}", "\n".join(lines)))


def _table(kernel: Kernel) -> Table:
    typed = _telling_tensors(kernel.rows)
    cards: dict[str, list[Table]] = {}
    for row in sorted(kernel.rows, key=_in_order):
        groups, config = cards.setdefault(row.card, []), keywords_of(row.config)
        group = next((group for group in groups if group["config"] == config), None)
        if group is None:
            mark = {"invented": True} if row.config in row.invented else {}
            groups.append(group := {"config": config, **mark, "keys": []})
        dtypes = {
            n: row.dtypes[n].removeprefix("torch.") if n in row.dtypes else None for n in typed
        }
        group["keys"].append(row.arguments | dtypes)
    return {"key": [*kernel.rows[0].arguments], "needs": kernel.needs, "cards": cards}


def _telling_tensors(rows: list[Row]) -> list[str]:
    """Name the first tensor, and the others whose types are needed to tell the rows apart."""

    def kinds(names: list[str]) -> int:
        return len({tuple(row.dtypes.get(name) for name in names) for row in rows})

    telling: list[str] = []
    for name in dict.fromkeys(name for row in rows for name in row.dtypes):
        if not telling or kinds([*telling, name]) > kinds(telling):
            telling.append(name)
    return telling


def _in_order(row: Row) -> list[tuple[float, str]]:
    values = [row.card, *row.dtypes.values(), *row.arguments.values()]
    return [(value, "") if isinstance(value, int | float) else (0, str(value)) for value in values]


def _joined(name: str, old: Table, new: Table) -> Table:
    """Add the cards that only the file has, if their configs still suit the kernel."""
    kept = {card: groups for card, groups in old["cards"].items() if card not in new["cards"]}
    if not kept:
        return new
    if set(old["key"]) != set(new["key"]) or _constants(kept) != _constants(new["cards"]):
        raise ArgumentError(
            f"the file has {name} for {', '.join(kept)}, with another key or other parameters. "
            "Tune it there again and `cache import` that, or delete it from the file"
        )
    needs = sorted({*old["needs"], *new["needs"]})
    return new | {"needs": needs, "cards": _sorted(kept | new["cards"])}


def _constants(cards: dict[str, list[Table]]) -> set[str]:
    """Name the parameters that the configs set, apart from those that steer a compiler."""
    names = {name for groups in cards.values() for group in groups for name in group["config"]}
    return names - COMPILER_OPTIONS


def _read(path: Path) -> tuple[Table, dict[str, Table]]:
    """Read the tables of a file that was exported before. It is parsed, and never run."""
    try:
        body = ast.parse(read_bytes(path, MAX_BYTES), path.name).body
        values = {ast.unparse(s.targets[0]): s.value for s in body if isinstance(s, ast.Assign)}
        cards, tables = (dict(ast.literal_eval(values[name])) for name in ("CARDS", "KERNELS"))
        for table in tables.values():  # so that a faulty edit is refused here
            _constants(table["cards"]), set(table["key"]), set(table["needs"])
        return _sorted(cards), _sorted(tables)
    except SyntaxError as error:
        cause = f"it is not Python: {error}"
    except OSError as error:
        cause = str(error.strerror or error)
    except (*UNREADABLE, AttributeError):
        cause = "it lacks the tables CARDS and KERNELS, as `cache export` writes them"
    raise ArgumentError(f"cannot add to {path}, which is left as it was: {cause}")


def _sorted(table: Table) -> Table:
    return dict(sorted(table.items()))


def _lines(lead: str, value: Any, indent: str, end: str = "") -> Iterator[str]:
    """Write a literal. What holds a dict, or is too long, gets a line for each item."""
    items = value.items() if isinstance(value, dict) else []
    parts = [(f"{_literal(name)}: ", item) for name, item in items]
    parts += [("", item) for item in value] if isinstance(value, list) else []
    line = f"{indent}{lead}{_literal(value)}{end}"
    if not parts or (len(line) <= WIDTH and "{" not in _literal(value)[1:]):
        yield line
        return
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    yield f"{indent}{lead}{opening}"
    for name, item in parts:
        yield from _lines(name, item, indent + INDENT, ",")
    yield f"{indent}{closing}{end}"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    text = ascii(value)
    has_plain_quotes = isinstance(value, str) and '"' not in value and "'" not in value
    return f'"{text[1:-1]}"' if has_plain_quotes else text
