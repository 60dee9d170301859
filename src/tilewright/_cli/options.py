"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_WORKLOAD = "llama-3-8b"

Workload = Annotated[
    str, typer.Argument(help=f"{DEFAULT_WORKLOAD}, or an op: mm, bmm, addmm or linear.")
]
Sizes = Annotated[
    list[str] | None, typer.Argument(help="For an op: MxNxK, or BxMxNxK for bmm. One or more.")
]
Dtype = Annotated[str, typer.Option(help="bf16, fp16, fp32 or tf32.")]
Layout = Annotated[str, typer.Option(help="Of a and b: n is row-major, t transposed.")]
Activation = Annotated[str | None, typer.Option(help="For linear: relu, gelu, gelu_tanh or silu.")]
Card = Annotated[str | None, typer.Option(help="A built-in card, such as h100 or mi300x.")]
Backends = Annotated[str | None, typer.Option(help="triton, torch or triton,torch.")]
Effort = Annotated[str | None, typer.Option(help="quick, default or exhaustive.")]
StoreFolder = Annotated[Path | None, typer.Option(help="The folder of tuning results.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
