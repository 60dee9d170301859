"""The registry knows every op by its `OpSpec`, and loads the rest of an op only when it is needed.

Nothing here imports torch: compile workers and `tilewright cache` come this way.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from tilewright._core.trial import config_name


@dataclass(frozen=True)
class OpSpec:
    """An op's folder holds one as `SPEC` in its `__init__.py`, and one for each helping op."""

    name: str  # in the store's keys and in workloads
    folder: str
    version: str  # a new one drops the stored results; tests/ops/pinned.py says when that is due
    functions: tuple[str, ...]  # the public ones, in `functions.py`
    problem: str  # its `Problem` class, as ".module:Name"
    task: str  # its `Task` class

    def load(self, target: str) -> Any:
        module, _, name = target.partition(":")
        return getattr(import_module(module, self.folder), name)


OPS: dict[str, OpSpec] = {}


def register(folder: str) -> None:
    specs = vars(import_module(folder)).values()
    OPS.update({spec.name: spec for spec in specs if isinstance(spec, OpSpec)})


def problem_of(op: str, described: Mapping[str, Any]) -> Any:
    """This raises ValueError, TypeError or KeyError for anything but a problem."""
    if op not in OPS:
        raise ValueError(f"this release has no op {op!r}")
    return OPS[op].load(OPS[op].problem).from_key(described)


def task_for_problem(op: str, problem: Any, device: Any) -> Any:
    return OPS[op].load(OPS[op].task)(problem.for_device(device), device)


def subject_of(key: Mapping[str, Any]) -> str:
    """This tells a person what a key of the store is about."""
    from tilewright._core.store.folder import call_of  # importing the package need not load it

    try:
        return call_of(key) if key["op"] == "kernel" else str(problem_of(key["op"], key["problem"]))
    except (AttributeError, KeyError, TypeError, ValueError):
        return f"{key.get('op')}, of another release"


def summary_of(key: Mapping[str, Any], candidate: Any) -> str:
    """The summary is short enough for a table."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return str(OPS[key["op"]].load(OPS[key["op"]].problem).summary(candidate))
    return config_name(candidate)
