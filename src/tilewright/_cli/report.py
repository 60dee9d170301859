"""`tilewright report` writes a page about a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright._cli.cache import existing_source
from tilewright._cli.options import AsJson, Source
from tilewright._cli.output import print_json, print_long_table
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.store import catalogue

if TYPE_CHECKING:
    from tilewright._report.gains import Gain


def report(
    workload: Annotated[
        Path | None, typer.Argument(help="A file from `run --record`: what does that program gain?")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "tilewright-report.html"
    ),
    store: Source = None,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained HTML page about a store or a bundle, and a program's gains."""
    source = existing_source(store)
    for given in filter(None, (source, workload)):
        if output.resolve() == given.resolve():
            raise ArgumentError(f"the report would replace {given}")
    # These import torch and matplotlib.
    from tilewright._report.gains import gains
    from tilewright._report.page import render
    from tilewright._workloads.files import read_recording

    gained = gains(read_recording(workload), catalogue.entries(source)) if workload else []
    with settings.settings(store=source):  # for its calibrations
        page, count = render(catalogue.entries(source), gained)
    try:
        output.write_bytes(page.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise ArgumentError(f"cannot write to {output}: {error.strerror}") from None
    if as_json:
        tables = {"gains": [table.to_json() for table in gained]} if workload else {}
        print_json({"file": str(output), "results": count, **tables})
        return
    for table in gained:
        total = f"Saved {table.saved_us / 1e3:.3f} ms of PyTorch's {table.torch_us / 1e3:.3f} ms"
        note = f"{total} on {table.card}." if table.card else f"None of these is in {source}."
        print_long_table([*map(_cells, table.rows)], note)
    print(f"Wrote {output}, about {count} result{'s' * (count != 1)}.")


def _cells(gain: "Gain") -> dict[str, str]:
    unknown = "not tuned" if gain.time_us is None else "no rival"
    return {
        "problem": gain.problem,
        "calls": str(gain.calls),
        "saved": unknown if gain.saved_us is None else f"{gain.saved_us / 1e3:.3f} ms",
        "layers": ", ".join(gain.layer_patterns),
    }
