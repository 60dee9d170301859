"""`tilewright record` writes sweeps."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tilewright._cli.options import (
    DEFAULT_WORKLOAD,
    Activation,
    AsJson,
    Dtype,
    Effort,
    Layout,
    Sizes,
    Workload,
)
from tilewright._cli.output import cells, print_json, print_table, with_progress
from tilewright._core import settings
from tilewright._core.errors import ArgumentError


def record(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .jsonl or .jsonl.gz file, new or to add to.")
    ],
    workload: Workload = DEFAULT_WORKLOAD,
    sizes: Sizes = None,
    dtype: Dtype = "bf16",
    layout: Layout = None,
    activation: Activation = None,
    effort: Effort = None,
    as_json: AsJson = False,
) -> None:
    """Time every config of a space on this GPU, for `replay` and `calibrate --from`."""
    # Imported here so that --help does not wait for torch.
    from tilewright._cases import cases
    from tilewright._gpu.capacity import check_memory
    from tilewright._gpu.probe import interpreting
    from tilewright._sweeps import files as sweep_files
    from tilewright._sweeps.measure import measure, timing_device

    problems = cases.parse_workload(workload, sizes, dtype, layout, activation)
    with settings.settings(effort=effort):
        effort = settings.current().effort
    where, device = timing_device("record")
    for case in problems if not interpreting() else ():
        check_memory(case.shape, 2 * case.problem().dram_bytes, device, where)
    sweep_files.check_appendable(output)
    rows = []
    for case in with_progress(problems, "recording"):
        start, task = time.perf_counter(), case.task(device)
        candidates = [estimate.candidate for estimate in task.rank(settings.BACKENDS, effort)]
        found = measure(task, candidates, where)
        try:
            sweep_files.append(output, found)
        except OSError as error:
            raise ArgumentError(f"cannot write to {output}: {error.strerror}") from None
        timed = [trial for trial in found.trials.values() if not trial.reason]
        best = min(timed, key=lambda trial: trial.time_us)
        row = {"problem": str(task), "timed": len(timed), "failed": len(candidates) - len(timed)}
        row |= {"best": task.problem.summary(best.candidate), "best_us": best.time_us}
        rows.append(row | {"took_s": time.perf_counter() - start})
    if as_json:
        print_json({"device": device.name, "file": str(output), "problems": rows})
    else:
        print_table(f"recorded on {device.name}", list(map(cells, rows)), f"Added to {output}.")
