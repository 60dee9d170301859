"""`tilewright bench`"""

import sys
import tempfile
from collections.abc import Callable, Iterator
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

MODELS = ("resnet50", "vit", "bert", "llama_prefill", "llama_decode", "gpt2_training")
SUITES = (
    "dense",
    "fused",
    "inductor",
    "unaligned",
    "layouts",
    "dtypes",
    "bmm",
    "eight_bit",
    "weight_only",
    "grouped",
    "conv",
    "conv_inductor",
    "timer",
    "tuning",
    "decorator",
    "fla",
    "libraries",
    *MODELS,
)


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(SUITES)}, or all. Default: dense."),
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
    names = SUITES if suites == ["all"] else tuple(suites or ["dense"])
    for name in names:
        if name not in SUITES:
            raise ArgumentError(
                f"the suite must be all or any of {', '.join(SUITES)}, not {name!r}"
            )
    # Imported here so that --help does not wait for torch.
    import torch

    from tilewright._bench.race import require_gpu

    where = require_gpu("bench")
    card, report = torch.cuda.get_device_name(where), {}
    with (
        tempfile.TemporaryDirectory() as empty,
        settings(mode="tune", effort=effort, store=store or empty),
    ):
        tables = (table for name in names for table in _tables(name, keep_peer).items())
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


def _tables(suite: str, keep_peer: Path | None) -> dict[str, Callable[..., Iterator[Row]]]:
    from tilewright._bench import convolutions, decorator, inference, kernels, libraries, tuning
    from tilewright._bench.whole_models import against_inductor

    if suite in MODELS:
        return {
            f"{suite} bf16, compiled": partial(against_inductor, name=suite, keep_peer=keep_peer)
        }
    dense = partial(kernels.products, suite="dense")
    conv = convolutions.convolutions
    fused_conv = partial(conv, bias=True, activation="relu")
    tables: dict[str, dict[str, Callable[..., Iterator[Row]]]] = {
        "dense": {"dense bf16": dense},
        "fused": {"linear + bias + GELU bf16": kernels.fused},
        "inductor": {
            "linear + bias + GELU bf16, with Inductor": partial(kernels.fused, with_inductor=True)
        },
        "unaligned": {"unaligned bf16": partial(kernels.products, suite="unaligned")},
        "layouts": {f"dense bf16 {x}": partial(dense, layout=x) for x in ("nn", "tn", "tt")},
        "dtypes": {f"dense {x}": partial(dense, dtype=x) for x in ("fp16", "tf32")},
        "bmm": {"bmm bf16": partial(kernels.products, suite="bmm", op="bmm")},
        "eight_bit": {
            "fp8, row scales": partial(inference.fp8, fast_accum=False),
            "fp8, row scales, fast accumulation": partial(inference.fp8, fast_accum=True),
            "int8": inference.int8,
        },
        "weight_only": {
            f"{name} against bf16": partial(inference.weight_only, weights=weights)
            for weights, name in (("nt", "int8 nt"), ("nn", "int8 nn"), ("int4", "int4"))
        },
        "grouped": {
            f"grouped {split}, {routing}": partial(
                inference.grouped, along_k=split == "along K", is_skewed=routing == "skewed"
            )
            for split in ("by rows", "along K")
            for routing in ("even", "skewed")
        },
        "conv": {
            "conv2d bf16, channels-last": conv,
            "conv2d bf16, channels-first": partial(conv, layout="nchw"),
            "conv2d + bias + ReLU bf16": fused_conv,
            "MobileNetV2's depthwise layers bf16": partial(conv, suite="depthwise"),
        },
        "conv_inductor": {
            "conv2d + bias + ReLU bf16, with Inductor": partial(fused_conv, with_inductor=True)
        },
        "timer": {"a kernel against itself": kernels.timer_against_itself},
        "tuning": {
            "time to the first result": tuning.first_calls,
            "host time of a warm call": tuning.host_time,
            "peak memory while tuning": tuning.memory,
        },
        "decorator": {
            "a plain GEMM with 19 configs": decorator.shape_after_shape,
            "host time of a warm launch": decorator.warm_launch,
            "background mode": decorator.background,
        },
        "fla": {"the first step of an fla layer": libraries.first_step},
        "libraries": {"results against stock's": libraries.same_results},
    }
    return tables[suite]


def _logged(row: Row) -> Row:
    """A log has no progress bar, and should keep what was measured if the run is cut short."""
    if not sys.stderr.isatty():
        print(*(f"{name}={cell}" for name, cell in cells(row).items()), sep="  ", file=sys.stderr)
    return row
