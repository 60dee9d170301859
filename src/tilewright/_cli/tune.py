"""`tilewright tune`"""

import time
from typing import Annotated, Any

import typer

from tilewright._cli.output import (
    AsJson,
    Effort,
    StoreFolder,
    print_json,
    print_table,
    with_progress,
)
from tilewright._core.errors import ArgumentError
from tilewright._core.settings import settings

WORKLOAD = "llama-3-8b"


def tune(
    workload: Annotated[
        str, typer.Argument(help=f"{WORKLOAD}, or an op: mm, bmm, addmm or linear.")
    ] = WORKLOAD,
    sizes: Annotated[
        list[str] | None, typer.Argument(help="For an op: MxNxK, or BxMxNxK for bmm. One or more.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32 or tf32.")] = "bf16",
    layout: Annotated[str, typer.Option(help="Of a and b: n is row-major, t transposed.")] = "nt",
    activation: Annotated[
        str | None, typer.Option(help="For linear: relu, gelu, gelu_tanh or silu.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Predict for a built-in card, such as h100 or mi300x.")
    ] = None,
    mode: Annotated[str | None, typer.Option(help="tune, predict or frozen.")] = None,
    backends: Annotated[str | None, typer.Option(help="triton, torch or triton,torch.")] = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Tune Llama-3-8B's layers, or the problems given. Without a GPU, predict for an H100."""
    # Imported here so that --help does not wait for torch.
    from tilewright._bench import cases
    from tilewright._bench.workload import Workload

    dtype, layout, workload = cases.parse_dtype(dtype), layout.lower(), workload.lower()
    if workload in cases.OPS:
        if not sizes:
            raise ArgumentError(f"{workload} needs sizes, as in `tune mm 512x4096x4096`")
        problems = [
            cases.Case(workload, cases.parse_sizes(s), dtype, layout, activation) for s in sizes
        ]
    elif workload != WORKLOAD:
        choices = ", ".join((WORKLOAD, *cases.OPS))
        raise ArgumentError(f"the workload must be one of {choices}, not {workload!r}")
    elif sizes or activation:
        raise ArgumentError(f"{WORKLOAD} takes neither sizes nor an activation")
    else:
        problems = cases.llama_3_8b(dtype, layout)

    start = time.perf_counter()
    with settings(mode=mode, backends=backends, effort=effort, store=store):
        job = Workload(problems, device)
        rows = [job.run(case) for case in with_progress(problems, "tuning")]
    took_s = time.perf_counter() - start
    if as_json:
        print_json({"device": job.device.name, "took_s": took_s, "problems": rows})
        return
    note = f"{len(rows)} problem{'s' * (len(rows) > 1)} in {took_s:.1f} s. {job.remark}"
    print_table(f"{workload}, {dtype}, on {job.device.name}", list(map(_cells, rows)), note)


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"layer": row["label"]} if row["label"] else {}
    cells |= {"sizes": "x".join(map(str, row["sizes"])), "choice": row["summary"]}
    cells |= {"time": f"{row['time_us']:.1f} us", "source": row["source"]}
    if row["torch_us"] is not None:
        cells["vs torch"] = f"{row['torch_us'] / row['time_us']:.2f}x"
    cells["roofline"] = f"{row['roofline_share']:.0%}"
    if row["source"] == "predicted" and (resources := row["resources"]):
        cells["smem"] = f"{resources['smem_bytes'] / 1024:.0f} KiB"
        cells["regs"] = str(resources["registers"])
        cells["spills"] = f"{resources['spill_bytes']} B"
    return cells
