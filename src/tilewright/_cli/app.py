"""This wires the subcommands together, and turns bad input into one line and exit status 2."""

import logging
import sys
from typing import Annotated, NoReturn

import typer

import tilewright
from tilewright._cli.bench import bench
from tilewright._cli.cache import cache
from tilewright._cli.calibrate import calibrate
from tilewright._cli.check import check
from tilewright._cli.diff import diff
from tilewright._cli.doctor import doctor
from tilewright._cli.explain import explain
from tilewright._cli.export import export
from tilewright._cli.moe import moe
from tilewright._cli.record import record
from tilewright._cli.replay import replay
from tilewright._cli.report import report
from tilewright._cli.run import PASS_THROUGH, run
from tilewright._cli.tune import tune, with_ray_address

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (tune, moe, explain, bench, record, replay, calibrate, report, doctor):
    app.command()(command)
app.command(context_settings=PASS_THROUGH)(run)
app.command(context_settings=PASS_THROUGH)(check)
cache.command()(export)
cache.command()(diff)
app.add_typer(cache, name="cache")

# Typer may carry its own copy of Click, so the class is found through one that it exports.
UsageError = typer.BadParameter.__mro__[1]


@app.callback(invoke_without_command=True)
def _top_level(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Tune Triton GPU kernels."""
    if version:
        print(f"tilewright {tilewright.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    logger, handler = logging.getLogger("tilewright"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("tilewright: %(message)s"))
    logger.addHandler(handler)
    try:
        arguments = with_ray_address(sys.argv[1:])
        sys.exit(app(arguments, prog_name="tilewright", standalone_mode=False))
    except (tilewright.ArgumentError, tilewright.NoKernelError) as error:
        _refuse(str(error))
    except UsageError as error:  # type: ignore[misc]
        _refuse(error.format_message())
    finally:
        logger.removeHandler(handler)


def _refuse(cause: str) -> NoReturn:
    print("tilewright:", *cause.split(), file=sys.stderr)
    sys.exit(2)
