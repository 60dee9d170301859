"""`tilewright bench` measures the published figures."""

import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilewright._cli.options import AsJson, Effort, StoreFolder
from tilewright._cli.output import (
    Row,
    cells,
    print_json,
    print_table,
    speed_summaries,
    with_progress,
)
from tilewright._core.errors import ArgumentError
from tilewright._core.settings import settings

MODELS = ("resnet50", "convnext", "vit", "bert", "llama_prefill", "llama_decode", "gpt2_training")
PRODUCTS = ("dense", "mid", "sustained", "unaligned", "layouts", "dtypes", "bmm")
FUSED = ("fused", "gated", "inductor")
OTHER_OPS = (
    "eight_bit",
    "weight_only",
    "grouped",
    "conv",
    "conv_inductor",
    "depthwise_wide",
    "conv_gradients",
    "conv_other",
    "attention",
)
LANGUAGE_MODELS = (
    "prefill",
    "training",
    "decode",
    "real_batches",
    "awq_decode",
    "generate",
    "serving",
)
TUNING = ("timer", "tuning", "decorator", "ranks", "fla", "libraries", "export", "bitwise")
ENGINES = ("vllm", "vllm_sweep", "sglang", "sglang_sweep")
# Each of these needs an engine, diffusers, DeepGEMM or Humming.
WITH_PEERS = (*ENGINES, "explore", "conv_models", "block_fp8", "block_fp8_experts", "zero_points")
SUITES = (*PRODUCTS, *FUSED, *OTHER_OPS, *TUNING, *WITH_PEERS, *LANGUAGE_MODELS, *MODELS, "plain")


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Any of {', '.join(SUITES)}. Default: dense. all leaves out those that need an "
            "engine, diffusers, DeepGEMM or Humming, as explore does."
        ),
    ] = None,
    effort: Effort = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
    keep_peer: Annotated[
        Path | None,
        typer.Option(
            help="For whole models: a folder for Inductor's caches and cold time, to use again.",
            file_okay=False,
        ),
    ] = None,
) -> None:
    """Measure the published figures beside their peers. Tunes afresh unless --store is given."""
    every = [name for name in SUITES if name not in WITH_PEERS]
    names = every if suites == ["all"] else suites or ["dense"]
    for name in names:
        if name not in SUITES:
            raise ArgumentError(
                f"the suite must be all or any of {', '.join(SUITES)}, not {name!r}"
            )
    # Imported here so that --help does not wait for torch.
    import torch

    from tilewright._bench.suites import Tables, tables_of
    from tilewright._bench.whole_models import against_inductor
    from tilewright._gpu.race import require_gpu

    def tables_for(name: str) -> Tables:
        model = partial(against_inductor, name=name, keep_peer=keep_peer)
        return {f"{name} bf16, compiled": model} if name in MODELS else tables_of(name)

    where = require_gpu("bench")
    card, report = torch.cuda.get_device_name(where), {}
    with (
        tempfile.TemporaryDirectory() as empty,
        settings(mode="tune", effort=effort, store=store or empty),
    ):
        tables = (table for name in names for table in tables_for(name).items())
        for title, measure in tables:
            with redirect_stdout(sys.stderr):  # Inductor prints
                rows = list(map(_logged, with_progress(measure(where), title)))
            summaries = speed_summaries(rows)
            report[title] = {"rows": rows, **summaries}
            if not as_json:
                footer = [{next(iter(rows[0])): label, **row} for label, row in summaries.items()]
                print_table(f"{title}, on {card}", [cells(row) for row in rows + footer])
    if as_json:
        print_json({"device": card, "tables": report})


def _logged(row: Row) -> Row:
    """A log has no progress bar, and should keep what was measured if the run is cut short."""
    if not sys.stderr.isatty():
        print(*(f"{name}={cell}" for name, cell in cells(row).items()), sep="  ", file=sys.stderr)
    return row
