"""Problems read back from the store's keys. Nothing here imports torch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tilewright._core.dtypes import ITEM_BYTES
from tilewright._core.store import call_of
from tilewright._core.trial import Candidate
from tilewright.ops._conv.problem import Conv, Images
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._matmul.config import summary
from tilewright.ops._matmul.problem import ACTIVATIONS, ADD_RELU, Matmul, Operand
from tilewright.ops._mixed.problem import Mixed

PROBLEMS: dict[str, type[Matmul | Conv]] = {
    "matmul": Matmul,
    "eight_bit": EightBit,
    "mixed": Mixed,
    "grouped": Grouped,
    "conv": Conv,
}


def problem_of(op: str, description: Mapping[str, Any]) -> Matmul | Conv:
    """Raises ValueError, TypeError or KeyError for anything but a problem."""
    if op not in PROBLEMS:
        raise ValueError(f"this release has no op {op!r}")
    fields = dict(description)
    for name, value in fields.items():
        if isinstance(value, dict):
            fields[name] = _operand(value, *((Images, 4) if op == "conv" else (Operand, 3)))
        elif isinstance(value, list):
            fields[name] = tuple(value)
    if fields.get("activation") not in (None, ADD_RELU, *ACTIVATIONS):
        raise ValueError(f"this release has no activation {fields['activation']!r}")
    problem = PROBLEMS[op](**fields)
    try:
        str(problem), problem.flops, problem.dram_bytes, hash(problem)
    except (AttributeError, IndexError, ZeroDivisionError) as error:
        raise ValueError(f"its problem is not whole: {error}") from None
    return problem


def subject_of(key: Mapping[str, Any]) -> str:
    """What a key of the store is about, for a person."""
    try:
        if key["op"] != "kernel":
            return str(problem_of(key["op"], key["problem"]))
        return call_of(key)
    except (AttributeError, KeyError, TypeError, ValueError):
        return f"{key.get('op')}, of another release"


def summary_of(key: Mapping[str, Any], candidate: Candidate) -> str:
    """Short enough for a table."""
    if key.get("op") != "kernel":
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            return summary(candidate)
    return str(candidate).removeprefix("config ")


def _operand(fields: dict[str, Any], kind: type[Any], rank: int) -> Any:
    shape, strides = tuple(fields["shape"]), tuple(fields["strides"])
    numbers = [*(size - 1 for size in shape), *strides, fields["misalignment_bytes"]]
    are_counts = all(type(number) is int and 0 <= number < 2**62 for number in numbers)
    if not are_counts or {len(shape), len(strides)} != {rank} or fields["dtype"] not in ITEM_BYTES:
        raise ValueError(f"{fields} is no operand")
    return kind(**fields | {"shape": shape, "strides": strides})
