"""`tilewright run` starts a program with our tuner installed."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from tilewright._core import settings, workload_log
from tilewright._core.errors import ArgumentError

# Whatever follows the program's name is the program's.
PASS_THROUGH = {"allow_interspersed_args": False}
RECORDER = "TILEWRIGHT_RECORDER"  # the process that says, as it ends, if nothing was recorded


Program = Annotated[
    list[str],
    typer.Argument(
        metavar="SCRIPT [ARGS]...",
        help="A script or a command, such as torchrun, and its arguments.",
    ),
]
IsModule = Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")]


def run(
    program: Program,
    module: IsModule = False,
    record: Annotated[
        Path | None, typer.Option(help="Add the program's problems to this workload, for `tune`.")
    ] = None,
    explore: Annotated[
        bool,
        typer.Option(
            "--explore",
            help="Look for faster configs than each kernel's author gave, and end with a table.",
        ),
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON on stderr for each search.")
    ] = False,
) -> None:
    """Run a Python program, with every Triton autotuner in it and its children tuning our way."""
    command, environment = with_our_tuner(program, module)
    if record is not None:
        workload_log.add(record, [])  # refuses a file of another kind
        environment[RECORDER] = str(os.getpid())
        environment[workload_log.VARIABLE] = str(record.absolute())
    if explore:
        environment |= {"TILEWRIGHT_EXPLORE": "1", "TILEWRIGHT_PRINT_TABLE": "1"}
    if as_json:
        environment["TILEWRIGHT_PRINT_JSON"] = "1"
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise ArgumentError(f"cannot run {command[0]}: {error.strerror}") from None


def with_our_tuner(program: list[str], module: bool) -> tuple[list[str], dict[str, str]]:
    """Give the command line and the environment that start a program with the tuner installed."""
    settings.current()  # a bad variable should not wait for the first kernel
    if module:
        sys.path.insert(0, os.getcwd())
        package = program[0].partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise ArgumentError(f"there is no module named {program[0]!r}")
    command = [sys.executable, "-m" if module else "--", *program]
    if not module and not os.path.exists(program[0]):
        command = [_executable(program[0]), *program[1:]]
    startup = Path(__file__).parents[1] / "_startup"
    paths = [str(startup), *filter(None, [os.environ.get("PYTHONPATH")])]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def _executable(name: str) -> str:
    """This Python's own scripts come first, in case its environment has not been activated."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        raise ArgumentError(f"there is no script at {name}, and no command of that name")
    return found
