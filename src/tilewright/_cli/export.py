"""`tilewright cache export` writes results as a bundle, as a Python file, or for fla."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright._cli.cache import Match, existing_source, matches, report
from tilewright._cli.options import AsJson, Source
from tilewright._cli.output import counted, printable
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.store import catalogue, editions
from tilewright._core.store.folder import UNREADABLE, cause_of
from tilewright._export import fla, python_file
from tilewright._export.selection import Selection, select

FORMATS = ("bundle", "python", "fla")


def export(
    target: Annotated[Path, typer.Argument(help="The file or folder to write, or to add to.")],
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="bundle; python, which needs no tilewright, and is the default for a .py; or fla.",
        ),
    ] = None,
    trust_tiles: Annotated[
        bool,
        typer.Option(
            "--trust-tiles",
            help="For python and fla: also ship invented tiles, for sizes that are not checked.",
        ),
    ] = False,
    match: Match = None,
    store: Source = None,
    as_json: AsJson = False,
) -> None:
    """Write the store's results out, to commit or to bake into an image."""
    source = existing_source(store)
    form = form or ("python" if target.suffix == ".py" else "bundle")
    if form not in FORMATS:
        raise ArgumentError(f"--format must be one of {', '.join(FORMATS)}, not {form!r}")
    if form == "bundle":
        if trust_tiles:
            raise ArgumentError("--trust-tiles is not for a bundle, whose tiles are checked in use")
        count = catalogue.export(source, target, lambda entry: matches(entry, match))
        message = f"{target} holds {counted(count, 'result')}."
        report(as_json, {"bundle": str(target), "results": count}, message)
        return
    selection = _selection(source, match, trust_tiles, form)
    try:
        (fla if form == "fla" else python_file).write(selection.kernels, target)
    except OSError as error:
        raise ArgumentError(f"cannot write to {target}: {error.strerror}") from None
    _report_kernels(selection, target, as_json)


def _selection(source: Path, match: str | None, trusts_tiles: bool, form: str) -> Selection:
    stored = (e for e in catalogue.entries(source) if e.winners and matches(e, match))
    current = [entry for entry in stored if not editions.is_outdated(source, entry)]
    try:
        selection = select(current, trusts_tiles, settings.current().bitwise)
    except (*UNREADABLE, AttributeError) as error:
        raise ArgumentError(f"{source} has a damaged result: {cause_of(error)}") from None
    for kernel in list(selection.kernels) if form == "fla" else ():
        if obstacle := fla.obstacle(kernel):
            selection.kernels.remove(kernel)
            selection.left_out[kernel.name] = obstacle
    if not selection.kernels:
        reasons = [f"Left out {name}, as {why}." for name, why in selection.left_out.items()]
        nothing = f"{source} has no results of your own kernels to export."
        raise ArgumentError(printable(" ".join([nothing, *reasons])))
    return selection


def _report_kernels(selection: Selection, target: Path, as_json: bool) -> None:
    written = {
        kernel.name: {"keys": len(kernel.rows), "configs": len({r.config for r in kernel.rows})}
        for kernel in selection.kernels
    }
    lines = [
        f"{name}: {counted(counts['configs'], 'config')} for {counted(counts['keys'], 'key')}"
        for name, counts in written.items()
    ]
    lines += [f"Left out {name}, as {why}." for name, why in selection.left_out.items()]
    if selection.untrusted:
        lines.append(
            f"Invented tiles are faster for {', '.join(selection.untrusted)}, but are checked only "
            "at the tuned sizes. If they are right at every size, add --trust-tiles."
        )
    lines.append(f"Wrote {counted(len(written), 'kernel')} to {target}.")
    document = {"target": str(target), "kernels": written, "left_out": selection.left_out}
    document |= {"untrusted_tiles": selection.untrusted}
    report(as_json, document, "\n".join(map(printable, lines)))
