"""`tilewright replay` scores the model and the search on sweeps."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from tilewright._cli.options import AsJson, Effort, StoreFolder
from tilewright._cli.output import cells, print_json, print_table, speed_summaries, with_progress
from tilewright._core import settings

Files = Annotated[list[Path], typer.Argument(help="From `record`, or CSV of a plain GEMM.")]
CsvCard = Annotated[str | None, typer.Option(help="The card of a CSV file, such as h100.")]

COSTS = ("median_error", "compiled", "timed", "tuning_s", "space_ms", "ranking_ms")
NOTE = "Speeds are shares of the best recorded. Tuning time is simulated, for 16 cores."


def replay(
    files: Files,
    device: CsvCard = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Score the model and the search on recorded times: regret against cost. Needs no GPU."""
    # Imported here so that --help does not wait for torch.
    from tilewright._sweeps import files as sweep_files
    from tilewright._sweeps.replay import host_times, replay as scored

    with settings.settings(effort=effort, store=store):
        effort = settings.current().effort
        sweeps = [sweep for path in files for sweep in sweep_files.read(path, device)]
        rows = [
            {"problem": str(s.problem), "configs": len(s.timed), **scored(s, effort)._asdict()}
            | host_times(s, effort)
            for s in with_progress(sweeps, "replaying")
        ]
    summaries = speed_summaries(rows)
    summaries["worst"] |= {name: max(row[name] for row in rows) for name in COSTS}
    summaries["mean"] = {name: fmean(row[name] for row in rows) for name in COSTS}
    cards = ", ".join(dict.fromkeys(sweep.device.name for sweep in sweeps))
    if as_json:
        print_json({"device": cards, "effort": effort, "rows": rows, **summaries})
        return
    footer = [{"problem": label, **row} for label, row in summaries.items()]
    print_table(f"{effort} effort, on {cards}", list(map(cells, rows + footer)), NOTE)
