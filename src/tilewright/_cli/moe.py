"""`tilewright moe` tunes a serving engine's expert kernel, and writes the file that it loads."""

import shlex
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright._cli.options import AsJson, Effort, Ray, StoreFolder
from tilewright._cli.output import Row, print_json, print_table, with_progress
from tilewright._cli.tune import on_ray
from tilewright._core import settings
from tilewright._core.errors import ArgumentError

if TYPE_CHECKING:
    from tilewright._engines.experts import Batch

SHORT_NAMES = {"num_warps": "warps", "num_stages": "stages", "GROUP_SIZE_M": "group"}
COPIES = "SGLang then reads only this folder, so it has been given a copy of SGLang's own files."
OTHER_KERNELS = (
    "By default vLLM tries other kernels first for these experts, which ignore the file."
)


def moe(
    model: Annotated[str, typer.Argument(help="A config.json, its folder, or a hub name.")],
    engine: Annotated[str, typer.Option(help="vllm or sglang. It must be installed.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for its file.")],
    tp: Annotated[int | None, typer.Option(help="The engine's tensor-parallel size.")] = None,
    ep: Annotated[int, typer.Option(help="The ranks that the experts are spread over.")] = 1,
    dtype: Annotated[
        str | None,
        typer.Option(help="bf16, fp16, fp8, fp8_channel or fp8_block. Default: the model's."),
    ] = None,
    fuse_shared: Annotated[
        bool | None,
        typer.Option(help="SGLang runs the shared expert as one more. Default: ask SGLang."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Batch sizes, as in 1,16,2048. Default: the engines' 18.")
    ] = None,
    max_trials: Annotated[
        int | None, typer.Option(min=1, help="Tiles a batch size. Default: by the effort.")
    ] = None,
    ray: Ray = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Tune the expert kernel of vLLM or SGLang for a model. An interrupted run resumes."""
    start = time.perf_counter()
    # Imported here so that --help does not wait for torch.
    from tilewright._cases.cases import token_counts
    from tilewright._engines import engines, files
    from tilewright._engines.experts import BATCH_SIZES, ENGINES, MAX_TRIALS, Batch
    from tilewright._engines.model import experts_of
    from tilewright._gpu.probe import find_card
    from tilewright._models.config_file import config_of

    if (engine := engine.lower()) not in ENGINES:
        raise ArgumentError(f"--engine must be {' or '.join(ENGINES)}, not {engine!r}")
    engine_folder = engines.folder_of(engine)
    sizes = BATCH_SIZES if tokens is None else sorted(set(token_counts(tokens)))
    with settings.settings(mode="tune", effort=effort, store=store):
        experts = experts_of(config_of(model), engine, tp, ep, dtype, fuse_shared)
        trials = max_trials or MAX_TRIALS[settings.current().effort]
        batches = [Batch(experts, size, trials) for size in sizes]
        files.prepare(folder := output.absolute())
        here = engines.engine_for(engine, engine_folder, find_card(None)[0])
        with here.understood():
            hidden = here.hidden_folder(experts)
        rows = _here(batches) if ray is None else on_ray(batches, ray)
    if failed := next((row for row in rows if "config" not in row), None):
        raise ArgumentError(f"{failed['shape']}: {failed['note']}")
    cards = {card: list(group) for card, group in groupby(rows, lambda row: row["device"])}
    paths = [path for group in cards.values() for path in _write(folder, group, hidden)]
    variable, took_s = files.VARIABLES[engine], time.perf_counter() - start
    arguments = max((row["arguments"] for row in rows), key=len)
    if as_json:
        written = {"files": list(map(str, paths)), "variable": {variable: str(folder)}}
        written |= {"arguments": arguments}
        print_json({"engine": engine, "took_s": took_s, **written, "batch_sizes": _public(rows)})
        return
    for card, group in cards.items():
        title = f"{ENGINES[engine]}, {experts}, on {card}"
        print_table(title, [_cells(row, ENGINES[engine]) for row in group])
    print(f"Tuned in {took_s:.0f} s. Wrote", *paths, sep="\n  ")
    print(f"Start the engine with\n  export {variable}={shlex.quote(str(folder))}")
    if arguments:
        print(f"and give it\n  {shlex.join(arguments)}\n{OTHER_KERNELS}")
    if hidden:
        print(COPIES)


def _here(batches: Sequence["Batch"]) -> list[Row]:
    from tilewright._gpu.probe import interpreting
    from tilewright._workloads.job import Job

    job = Job(None, interprets=interpreting())
    rows = with_progress(map(job.run, batches), "tuning", len(batches))
    return [row | {"device": job.device.name} for row in rows]


def _write(folder: Path, rows: list[Row], hidden: Path | None) -> list[Path]:
    """Write one card's files. `hidden` is the engine's own folder, if `folder` takes its place."""
    from tilewright._engines import files

    tuned, names = {row["tokens"]: row["config"] for row in rows}, rows[0]["files"]
    if hidden:
        files.remove_copies(hidden, folder, names)
    paths = [folder / name for name in names]
    written = files.write(paths, tuned, rows[0]["untuned"], rows[0]["needs_down"])
    if hidden:
        files.copy_shipped(hidden, folder)
    return written


def _public(rows: list[Row]) -> list[Row]:
    private = ("op", "label", "shape", "files", "untuned", "needs_down", "arguments")
    return [{name: value for name, value in row.items() if name not in private} for row in rows]


def _cells(row: Row, engine: str) -> dict[str, str]:
    config: dict[str, Any] = row["config"]
    cells = {"batch": str(row["tokens"])}
    cells["tile"] = "x".join(str(config[f"BLOCK_SIZE_{axis}"]) for axis in "MNK")
    cells |= {short: str(config[name]) for name, short in SHORT_NAMES.items()}
    cells["time"] = f"{row['time_us']:.1f} us"
    cells[f"{engine}'s"] = f"{row['engine_us']:.1f} us" if row["engine_us"] else "fails"
    cells["its config"] = row["engine_source"] + ", kept" * (config == row["engine_config"])
    cells["speed"] = f"{row['engine_us'] / row['time_us']:.2f}x" if row["engine_us"] else ""
    return cells | {"source": row["source"]}
