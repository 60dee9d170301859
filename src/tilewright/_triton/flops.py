"""Counts the arithmetic of a launch's `tl.dot`s, from the kernel's IR and its integer arguments.

The scalar part of the IR is worked out for all programs at once, which gives each loop's trips.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

MAX_PROGRAMS = 2**22
Value = Any  # an integer, or an array of one for each program; None if it is not known

DEFINITION = re.compile(r"(?:(%[\w.$-]+)(?::\d+)? = )?([\w.]+) ?(.*)")
OPERAND = re.compile(r"%[\w.$#-]+")
DOT = re.compile(r": tensor<([\dx]+)x(\w+)> \* tensor<[\dx]*?(\d+)x[a-z]\w*>")
JUMPS = re.compile(r"\b(cf\.\w+|tt\.call|tt\.dot_scaled)\b")  # or arithmetic that is not counted

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.remsi": np.fmod,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.select": np.where,
    "arith.extsi": np.asarray,
    "arith.trunci": np.asarray,
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "slt": np.less,
    "sle": np.less_equal,
    "sgt": np.greater,
    "sge": np.greater_equal,
}


def dot_flops(ir: str, values: Mapping[str, Any], grid: tuple[int, ...]) -> dict[str, float]:
    """Count the flops at each precision. The result is empty if any depends on data in memory."""
    if "tt.dot " not in ir or JUMPS.search(ir) or not 0 < prod(grid) <= MAX_PROGRAMS:
        return {}
    walk = _Walk(values, grid)
    with np.errstate(all="ignore"):  # a branch that no program takes may divide by zero
        for line in ir.splitlines():
            walk.read(line.strip().partition(" loc(")[0] + " {" * line.endswith("{"))
    return {} if walk.is_lost else dict(walk.flops)


class _Walk:
    def __init__(self, values: Mapping[str, Any], grid: tuple[int, ...]) -> None:
        self._known: dict[str, Value] = {f"%{n}": v for n, v in values.items() if type(v) is int}
        self._grid = dict(zip("xyz", grid, strict=True))
        self._ids = dict(zip("xyz", np.indices(grid).reshape(3, -1), strict=True))
        # For each open region: how often each program runs it, and how often its `else`.
        self._runs: list[tuple[Value, Value]] = [(np.ones(prod(grid)), None)]
        self.flops: dict[str, float] = defaultdict(float)
        self.is_lost = False

    def read(self, line: str) -> None:
        if line.startswith("}"):
            _, otherwise = self._runs.pop()
            if line.endswith("{"):
                self._runs.append((otherwise, None))
            return
        found = DEFINITION.match(line)
        result, op, rest = found.groups() if found else (None, "", "")
        operands = [self._known.get(name) for name in OPERAND.findall(rest)]
        if op == "tt.dot":
            self._count(rest)
        if line.endswith("{"):
            self._runs.append(self._region(op, rest, operands))
        if result:
            self._known[result] = None if "tensor<" in rest else self._value(op, rest, operands)

    def _region(self, op: str, rest: str, operands: list[Value]) -> tuple[Value, Value]:
        runs = self._runs[-1][0]
        if op in ("module", "tt.func"):
            return runs, None
        for name in re.findall(r"(%[\w.$-]+) = ", rest):  # these change from trip to trip
            self._known[name] = None
        if op == "scf.for" and _are_known(runs, *operands[1:4]):
            low, high, step = operands[1:4]
            return runs * np.maximum(np.ceil(np.divide(high - low, step)), 0), None
        if op == "scf.if" and _are_known(runs, operands[0]):
            return runs * (operands[0] != 0), runs * (operands[0] == 0)
        return None, None

    def _value(self, op: str, rest: str, operands: list[Value]) -> Value:
        word = rest.partition(" ")[0].rstrip(",")
        if op == "tt.get_program_id":
            return self._ids[word]
        if op == "tt.get_num_programs":
            return self._grid[word]
        if op == "arith.constant":
            return int(word) if re.fullmatch(r"-?\d+", word) else None
        function = COMPARISONS.get(word) if op == "arith.cmpi" else ARITHMETIC.get(op)
        return function(*operands) if function and _are_known(*operands) else None

    def _count(self, rest: str) -> None:
        runs, found = self._runs[-1][0], DOT.search(rest)
        precision = _precision(found[2], rest) if found else None
        if runs is None or not found or not precision:
            self.is_lost = True
            return
        products = prod(map(int, found[1].split("x"))) * int(found[3])
        self.flops[precision] += 2 * products * float(runs.sum())


def _are_known(*values: Value) -> bool:
    return all(value is not None for value in values)


def _precision(element: str, dot: str) -> str | None:
    if element == "f32":
        asked = re.search(r"inputPrecision = (\w+)", dot)
        return {"ieee": "fp32", "tf32": "tf32"}.get(asked[1] if asked else "ieee")
    if element.startswith(("f8", "i8")):
        return "8-bit"
    return "16-bit" if element in ("f16", "bf16") else None
