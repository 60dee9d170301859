"""`tilewright tune` tunes a workload ahead of its use."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright._cases.options import Options
from tilewright._cli.options import (
    DEFAULT_WORKLOAD,
    OP_NAMES,
    Activation,
    AsJson,
    Backends,
    Card,
    Effort,
    Layout,
    Ray,
    Sizes,
    StoreFolder,
)
from tilewright._cli.output import Row, print_json, print_table, with_progress
from tilewright._core import settings
from tilewright._core.errors import ArgumentError

if TYPE_CHECKING:
    from tilewright._workloads.items import Item
    from tilewright._workloads.job import Job

WORKLOADS = (
    "A workload from `run --record`, a list of shapes, or a Hugging Face model: its config.json, "
    "its folder or its name on the Hub. "
    f"Or {DEFAULT_WORKLOAD}, or an op: {OP_NAMES}."
)
FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
LOOK_AHEAD = 64  # problems that are compiling while one is tuned
MAX_INTERPRETED_FLOPS = 2**26


def tune(
    workload: Annotated[str, typer.Argument(help=WORKLOADS)] = DEFAULT_WORKLOAD,
    sizes: Sizes = None,
    dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16, fp32 or tf32. Default: the model's, or bf16.")
    ] = None,
    layout: Layout = None,
    activation: Activation = None,
    tokens: Annotated[
        str | None, typer.Option(help="For a config.json: token counts, as in 1,16,2048.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="For a model: all that it will ask for, up to so many tokens in a batch."
        ),
    ] = None,
    tp: Annotated[
        int | None, typer.Option(help="For a config.json: tensor-parallel ranks.")
    ] = None,
    fuse: Annotated[
        bool,
        typer.Option(help="For a config.json: one product for Q, K and V; one for gate and up."),
    ] = True,
    ray: Ray = None,
    device: Card = None,
    mode: Annotated[str | None, typer.Option(help="tune, predict or frozen.")] = None,
    backends: Backends = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Tune a workload, by default Llama-3-8B's layers. Without a GPU, predict for an H100."""
    if ray is not None and device:
        raise ArgumentError("--ray tunes on the cards that it finds, so it takes no --device")
    options = Options(dtype, layout, activation, tokens, tp, fuse, max_tokens, device or None)
    with settings.settings(mode=mode, backends=backends, effort=effort, store=store):
        items, is_file = _items(workload, sizes, options)
        start = time.perf_counter()
        if ray is not None:
            rows = on_ray(items, ray)
            card = ", ".join(dict.fromkeys(row["device"] for row in rows))
            remark = f"Results are kept in {settings.current().store}."
        else:
            job = _job(items, device, is_file)
            rows = list(with_progress(_in_turn(job, items), "tuning", len(items)))
            card, remark = job.device.name, job.remark
    took_s = time.perf_counter() - start
    if as_json:
        print_json({"device": card, "took_s": took_s, "problems": rows})
    else:
        dtypes = dict.fromkeys(row["dtype"] for row in rows if "dtype" in row)
        title = ", ".join([workload if is_file else workload.lower(), *dtypes, f"on {card}"])
        notes = [f"{row['source']}: {row['shape']}: {row['note']}" for row in rows if "note" in row]
        summary = f"{len(rows)} problem{'s' * (len(rows) > 1)} in {took_s:.1f} s. {remark}"
        print_table(title, list(map(_cells, rows)), "\n".join([*notes, summary]))
    if any(row["source"] == "failed" for row in rows):
        raise typer.Exit(1)


def with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    if arguments[:1] not in (["tune"], ["moe"]) or "--ray" not in arguments:
        return arguments
    place = arguments.index("--ray") + 1
    is_address = re.fullmatch(r"auto|local|\w+://.+|[^/]+:\d+", "".join(arguments[place:][:1]))
    return arguments if is_address else [*arguments[:place], "local", *arguments[place:]]


def _items(
    workload: str, sizes: list[str] | None, options: Options
) -> tuple[Sequence["Item"], bool]:
    # Imported here so that --help does not wait for torch.
    from tilewright._cases import cases
    from tilewright._models import config_file
    from tilewright._workloads import files

    if workload.lower() in (*cases.OPS, cases.LLAMA):
        options.refuse_those_for_models()
        choices = ("bf16" if options.dtype is None else options.dtype, options.layout)
        return cases.parse_workload(workload, sizes, *choices, options.activation), False
    is_for_model = options.max_tokens is not None or options.tokens is not None
    is_for_model |= "/" in workload and not workload.lower().endswith(FILE_SUFFIXES)
    if not os.path.exists(workload) and not (is_for_model and config_file.is_hub_name(workload)):
        choices_text = ", ".join((cases.LLAMA, *cases.OPS))
        raise ArgumentError(
            f"the workload must be a file or one of {choices_text}, not {workload!r}"
        )
    if sizes:
        raise ArgumentError(f"a file takes no sizes, but {sizes[0]!r} follows it")
    return files.read(config_file.path_of(workload), options), True


def _job(items: Sequence["Item"], card: str | None, is_file: bool) -> "Job":
    from tilewright._gpu.probe import interpreting
    from tilewright._workloads.job import Job

    flops = (item.problem().flops for item in items if hasattr(item, "problem"))
    is_small = is_file and max(flops, default=0) <= MAX_INTERPRETED_FLOPS
    return Job(card, interprets=is_small and not card and interpreting(), is_bulk=is_file)


def _in_turn(job: "Job", items: Sequence["Item"]) -> Iterator[Row]:
    job.start(items[:LOOK_AHEAD])
    for index, item in enumerate(items):
        yield job.run(item)
        job.start(items[index + LOOK_AHEAD : index + LOOK_AHEAD + 1])


def on_ray(items: Sequence["Item"], address: str) -> list[Row]:
    from tilewright._workloads import cluster

    with cluster.connected(address):
        rows = list(with_progress(cluster.Spread(items), "tuning"))
    return sorted(rows, key=lambda row: (row["device"], row.pop("index")))


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"card": row["device"]} if "device" in row else {}
    cells |= {"layer": row["label"]} if row["label"] else {}
    cells |= {"sizes": row["shape"], "choice": row.get("summary", "")}
    cells |= {"time": f"{row['time_us']:.1f} us" if row.get("time_us") else ""}
    cells |= {"source": row["source"]}
    if row.get("torch_us") is not None:
        cells["vs torch"] = f"{row['torch_us'] / row['time_us']:.2f}x"
    if "roofline_share" in row:
        cells["roofline"] = f"{row['roofline_share']:.0%}"
    if row["source"] == "predicted" and (resources := row.get("resources")):
        cells["smem"] = f"{resources['smem_bytes'] / 1024:.0f} KiB"
        cells["regs"] = str(resources["registers"])
        cells["spills"] = f"{resources['spill_bytes']} B"
    return cells
