"""`tilewright calibrate` fits the model to a card."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tilewright._cli.options import AsJson, StoreFolder
from tilewright._cli.output import cells, print_json, print_table, with_progress
from tilewright._cli.replay import CsvCard
from tilewright._core.errors import ArgumentError
from tilewright._core.settings import settings


def calibrate(
    files: Annotated[
        list[Path] | None,
        typer.Option("--from", help="Fit to a file of sweeps, with no GPU. May be repeated."),
    ] = None,
    device: CsvCard = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Fit the model's constants to this card, and keep them in the store."""
    start = time.perf_counter()
    # Imported here so that --help does not wait for torch.
    from tilewright._core.model import calibration
    from tilewright._core.model.fit import Timed, accuracy, fit
    from tilewright._sweeps import files as sweep_files
    from tilewright._sweeps.calibrate import measure_card
    from tilewright._sweeps.measure import timing_device

    if device and not files:
        raise typer.BadParameter("--device names the card of a CSV file given with --from")
    with settings(store=store):
        if files:
            sweeps = [sweep for path in files for sweep in sweep_files.read(path, device)]
        else:
            where, here = timing_device("calibrate")
            sweeps = [s for s in with_progress(measure_card(here, where), "measuring") if s.timed]
        cards = {(sweep.device.name, sweep.device.sm_count): sweep.device for sweep in sweeps}
        if len(cards) != 1:
            raise ArgumentError(f"calibrate needs the times of one card, and has {len(cards)}")
        (card,) = cards.values()
        problems = [Timed(sweep.work(), sweep.times_us()) for sweep in sweeps]
        constants = fit({card: problems})[card]
        try:
            path = calibration.save(card, constants)
        except OSError as error:
            raise ArgumentError(f"the calibration cannot be saved: {error}") from None
    rows = [
        {"constants": "built in", **accuracy(problems, card, card.constants)},
        {"constants": "calibrated", **accuracy(problems, card, constants)},
    ]
    took_s, timed = time.perf_counter() - start, sum(len(p.times_us) for p in problems)
    if as_json:
        values = {name: value for name, value in asdict(constants).items() if name != "origin"}
        report = {"device": card.name, "file": str(path), "took_s": took_s, "timed": timed}
        print_json(report | {"accuracy": rows, "constants": values})
        return
    title = f"{card.name}, on the {timed} times of {len(problems)} problems that were fitted"
    print_table(title, list(map(cells, rows)), f"Took {took_s:.0f} s. Saved in {path}.")
