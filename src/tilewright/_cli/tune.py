"""`tilewright tune`"""

import time
from typing import Annotated, Any

import typer

from tilewright._cli.options import (
    DEFAULT_WORKLOAD,
    Activation,
    AsJson,
    Backends,
    Card,
    Dtype,
    Effort,
    Layout,
    Sizes,
    StoreFolder,
    Workload,
)
from tilewright._cli.output import print_json, print_table, with_progress
from tilewright._core.settings import settings


def tune(
    workload: Workload = DEFAULT_WORKLOAD,
    sizes: Sizes = None,
    dtype: Dtype = "bf16",
    layout: Layout = None,
    activation: Activation = None,
    device: Card = None,
    mode: Annotated[str | None, typer.Option(help="tune, predict or frozen.")] = None,
    backends: Backends = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Tune Llama-3-8B's layers, or the problems given. Without a GPU, predict for an H100."""
    # Imported here so that --help does not wait for torch.
    from tilewright._bench import cases
    from tilewright._bench.workload import Job

    problems = cases.parse_workload(workload, sizes, dtype, layout, activation)
    start = time.perf_counter()
    with settings(mode=mode, backends=backends, effort=effort, store=store):
        job = Job(problems, device)
        rows = [job.run(case) for case in with_progress(problems, "tuning")]
    took_s = time.perf_counter() - start
    if as_json:
        print_json({"device": job.device.name, "took_s": took_s, "problems": rows})
        return
    note = f"{len(rows)} problem{'s' * (len(rows) > 1)} in {took_s:.1f} s. {job.remark}"
    title = f"{workload.lower()}, {problems[0].dtype}, on {job.device.name}"
    print_table(title, list(map(_cells, rows)), note)


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"layer": row["label"]} if row["label"] else {}
    cells |= {"sizes": row["shape"], "choice": row["summary"]}
    cells |= {"time": f"{row['time_us']:.1f} us", "source": row["source"]}
    if row["torch_us"] is not None:
        cells["vs torch"] = f"{row['torch_us'] / row['time_us']:.2f}x"
    cells["roofline"] = f"{row['roofline_share']:.0%}"
    if row["source"] == "predicted" and (resources := row["resources"]):
        cells["smem"] = f"{resources['smem_bytes'] / 1024:.0f} KiB"
        cells["regs"] = str(resources["registers"])
        cells["spills"] = f"{resources['spill_bytes']} B"
    return cells
