"""`tilewright run` starts a program with our tuner installed."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright._core import settings, workload_log
from tilewright._core.errors import ArgumentError

# Whatever follows the program's name is the program's.
PASS_THROUGH = {"allow_interspersed_args": False}


def run(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A script and its arguments.")
    ],
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    record: Annotated[
        Path | None, typer.Option(help="Add the program's problems to this workload, for `tune`.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON on stderr for each search.")
    ] = False,
) -> None:
    """Run a Python program, with every Triton autotuner in it and its children tuning our way."""
    settings.current()  # a bad variable should not wait for the first kernel
    if module:
        sys.path.insert(0, os.getcwd())
        package = program[0].partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise ArgumentError(f"there is no module named {program[0]!r}")
    elif not os.path.exists(program[0]):
        raise ArgumentError(f"there is no script at {program[0]}")
    startup = Path(__file__).parents[1] / "_startup"
    paths = [str(startup), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if record is not None:
        _check_appendable(record)
        environment[workload_log.VARIABLE] = str(record.absolute())
    if as_json:
        environment["TILEWRIGHT_PRINT_JSON"] = "1"
    os.execve(sys.executable, [sys.executable, "-m" if module else "--", *program], environment)


def _check_appendable(path: Path) -> None:
    try:
        with open(path, "ab+") as file:
            file.seek(0)
            if (start := file.read(64)) and workload_log.MARK.encode() not in start:
                raise ArgumentError(f"{path} was not written by --record, so it is not added to")
            file.seek(-1 if start else 0, os.SEEK_END)
            if file.read() not in (b"", b"\n"):
                file.write(b"\n")
    except OSError as error:
        raise ArgumentError(f"cannot write to {path}: {error.strerror}") from None
