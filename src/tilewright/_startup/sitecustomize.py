"""Python imports this at start-up under `tilewright run`, in the program and in its children.

It waits for the program to import Triton, which must come after the program has set variables such
as TRITON_INTERPRET.
"""

import atexit
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any


class InstallAfterTriton:
    def __init__(self) -> None:
        self._looking = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "triton" or self._looking:
            return None
        self._looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking = False
        if spec is None or spec.loader is None or importlib.util.find_spec("tilewright") is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module: Any) -> None:
            execute(module)
            importlib.import_module("tilewright").install()

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def say_if_nothing_was_recorded() -> None:
    path = os.environ.get("TILEWRIGHT_RECORD", "")
    is_the_program = os.environ.get("TILEWRIGHT_RECORDER") == str(os.getpid())
    if is_the_program and os.path.isfile(path) and not os.path.getsize(path):
        from tilewright._core.workload_log import NOTHING_RECORDED

        print(f"tilewright: {NOTHING_RECORDED}", file=sys.stderr)


def print_what_was_explored() -> None:
    table = sys.modules.get("tilewright._autotune.explore.table")  # if any kernel was launched
    if table and os.environ.get("TILEWRIGHT_PRINT_TABLE") == "1":
        table.print_table()


def start() -> None:
    atexit.register(print_what_was_explored)
    atexit.register(say_if_nothing_was_recorded)
    sys.meta_path.insert(0, InstallAfterTriton())
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # the one that this file hides
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    start()
