"""`tilewright report` writes a page about a store."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright._cli.cache import existing_source
from tilewright._cli.options import AsJson, Source
from tilewright._cli.output import print_json
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.store import catalogue


def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "tilewright-report.html"
    ),
    store: Source = None,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained HTML page about a store or a bundle."""
    source = existing_source(store)
    if output.resolve() == source.resolve():
        raise ArgumentError(f"the report would replace {source}")
    from tilewright._report.page import render  # imports torch and matplotlib

    with settings.settings(store=source):  # for its calibrations
        page, count = render(catalogue.entries(source))
    try:
        output.write_bytes(page.encode("utf-8", "backslashreplace"))
    except OSError as error:
        raise ArgumentError(f"cannot write to {output}: {error.strerror}") from None
    if as_json:
        print_json({"file": str(output), "results": count})
    else:
        print(f"Wrote {output}, about {count} result{'s' * (count != 1)}.")
